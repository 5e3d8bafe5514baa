//! Dates and times in a pickle, which holds their fields packed into bytes.

use jiff::civil::{Date, Time};

use crate::formats::nodes::{tagged, text};
use crate::formats::pickle::Node;
use crate::tree::Value;

/// The top bit of the month or hour says which of two equal wall-clock times is meant.
const FOLD: u8 = 0x80;

pub(super) fn date_or_time(class: &str, args: &[Node]) -> Option<Value> {
    let tag = class.strip_prefix("datetime.")?;
    if tag == "timedelta" {
        return timedelta(args);
    }
    let (packed, zone) = args.split_first()?;
    let (spelled, folded) = match (tag, &packed.bytes()?[..]) {
        ("date", packed) => return Some(tagged(tag, Value::Str(date(packed)?), [])),
        ("time", packed) => (time(packed)?, packed[0]),
        ("datetime", packed) => (format!("{}T{}", date(packed.get(..4)?)?, time(&packed[4..])?), packed[2]),
        _ => return None,
    };
    let mut attrs = zone.first().map_or(Some(Vec::new()), |&zone| zone_attrs(zone))?;
    attrs.push(("fold", Value::Int((folded >= FOLD).into())));
    Some(tagged(tag, Value::Str(spelled), attrs))
}

fn date(packed: &[u8]) -> Option<String> {
    let &[high, low, month, day] = packed else { return None };
    let year = Some(i16::from_be_bytes([high, low])).filter(|&year| year > 0)?;
    Some(Date::new(year, (month & !FOLD) as i8, day as i8).ok()?.to_string())
}

fn time(packed: &[u8]) -> Option<String> {
    let &[hour, minute, second, high, middle, low] = packed else { return None };
    let whole = Time::new((hour & !FOLD) as i8, minute as i8, second as i8, 0).ok()?;
    match u32::from_be_bytes([0, high, middle, low]) {
        0 => Some(whole.to_string()),
        microseconds => (microseconds < 1_000_000).then(|| format!("{whole}.{microseconds:06}")),
    }
}

fn timedelta(args: &[Node]) -> Option<Value> {
    let [days, seconds, microseconds] = args else { return None };
    let fields = [("days", days.int()?), ("seconds", seconds.int()?), ("microseconds", microseconds.int()?)];
    Some(tagged("timedelta", Value::None, fields.map(|(name, number)| (name, Value::Int(number)))))
}

fn zone_attrs(zone: Node) -> Option<Vec<(&'static str, Value)>> {
    if let Some(args) = zone.args_of("datetime.timezone") {
        let offset = args.first()?.args_of("datetime.timedelta")?;
        let name = args.get(1).map_or_else(|| default_name(&offset), |name| name.name().map(str::to_owned))?;
        return Some(vec![("offset", timedelta(&offset)?), ("zone_name", Value::Str(name))]);
    }
    // A ZoneInfo is made by a method of its class, which only protocol 4 can name directly.
    let (call, method) = zone.call().map(|call| (call, zone.to(call.callable)))?;
    let class = method.global().or_else(|| method.args_of("builtins.getattr")?.first()?.global())?;
    let key = zone.to(call.args).fields()?.first()?.name()?;
    class.starts_with("zoneinfo.ZoneInfo").then(|| vec![("zone", text(key))])
}

fn default_name(offset: &[Node]) -> Option<String> {
    let seconds = offset.first()?.int()?.checked_mul(86_400)?.checked_add(offset.get(1)?.int()?)?;
    let (sign, minutes) = (if seconds < 0 { '-' } else { '+' }, seconds.unsigned_abs() / 60);
    Some(if seconds == 0 { "UTC".into() } else { format!("UTC{sign}{:02}:{:02}", minutes / 60, minutes % 60) })
}
