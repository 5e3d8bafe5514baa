//! The verdict of a drill, with its likely causes.

use serde::Serialize;
use tensorkeep::Result;

use super::compare::{Difference, UNREGISTERED, compare};
use super::trial::Trial;
use crate::draw::Page;

/// How many of the differing paths are printed.
const LISTED: usize = 8;

/// Two samples of noise may well differ by this factor.
const NOISE_MARGIN: f64 = 4.0;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Exact,
    Inexact,
    Nondeterministic,
}

#[derive(Serialize)]
pub struct Report {
    pub verdict: Verdict,
    /// The first step that differs.
    step: Option<u64>,
    differs: Vec<String>,
    #[serde(skip)]
    summary: String,
    #[serde(skip)]
    notes: Vec<String>,
}

impl Report {
    pub fn of(unbroken: &Trial, resumed: &Trial, again: &Trial) -> Result<Self> {
        let (base, next) = (unbroken.base, unbroken.steps.first().map(|step| step.step));
        if let Some(cause) = wrong_step(unbroken, resumed) {
            let summary = format!("inexact: the script does not go on from step {base}");
            let notes = vec![format!("likely cause: {cause}")];
            return Ok(Self { verdict: Verdict::Inexact, step: next, differs: vec!["step".into()], summary, notes });
        }
        let (noise, gaps) = (compare(resumed, again)?, compare(unbroken, resumed)?);
        let first = |differences: &[Difference]| differences.iter().position(|one| !one.paths.is_empty());
        let last = gaps.last().map_or(base, |last| last.step);
        let (verdict, found, summary, notes) = if let Some(index) = first(&noise) {
            let summary =
                format!("nondeterministic: two resumes from step {base} differ at step {}", noise[index].step);
            let mut notes = vec![size_of_noise(&noise, &gaps, last)];
            notes.extend(causes(&noise[..=index], &[]).unwrap_or_else(|| vec![NOT_SEEDED.into()]));
            (Verdict::Nondeterministic, Some(&noise[index]), summary, notes)
        } else if let Some(index) = first(&gaps) {
            let summary = format!("inexact: resumed from step {base}, the run differs at step {}", gaps[index].step);
            let notes = causes(&gaps[..=index], &noise).unwrap_or_else(|| vec![NOT_REGISTERED.into()]);
            (Verdict::Inexact, Some(&gaps[index]), summary, notes)
        } else {
            let summary = format!("exact: resumed from step {base}, the run is the same to the bit up to step {last}");
            (Verdict::Exact, None, summary, Vec::new())
        };
        let differs = found.map(|found| found.paths.clone()).unwrap_or_default();
        Ok(Self { verdict, step: found.map(|found| found.step), differs, summary, notes })
    }

    pub fn draw(&self, page: &mut Page) {
        page.line(&self.summary);
        for path in self.differs.iter().take(LISTED) {
            page.line(format!("  {path}"));
        }
        if self.differs.len() > LISTED {
            page.line(format!("  and {} more", self.differs.len() - LISTED));
        }
        for note in &self.notes {
            page.line(note);
        }
    }
}

const NOT_SEEDED: &str = "likely cause: a kernel that is not deterministic, the clock, or a random stream that nobody \
                          seeds; try torch.use_deterministic_algorithms(True)";
const NOT_REGISTERED: &str = "likely cause: an unregistered object, or state that is missing from a state_dict";

fn wrong_step(unbroken: &Trial, resumed: &Trial) -> Option<String> {
    let numbers = |trial: &Trial| trial.steps.iter().filter(|one| one.prefix.is_empty()).map(|one| one.step).collect();
    let [expected, found]: [Vec<u64>; 2] = [unbroken, resumed].map(numbers);
    match resumed.resumed_from {
        None => Some("it restores no checkpoint; call restore(), and do not pass restart=True".into()),
        Some(step) if step != unbroken.base => Some(format!("it restores step {step} instead of the newest")),
        Some(_) if expected == found => None,
        Some(_) => Some(format!(
            "its step counter, which {}; start the loop at ckpt.step + 1",
            found.first().map_or("ends at once".into(), |first| format!("goes on at {first}"))
        )),
    }
}

fn size_of_noise(noise: &[Difference], gaps: &[Difference], last: u64) -> String {
    let [noise, gap] = [noise, gaps].map(|all| all.last().map_or(0.0, |last| last.largest));
    let judgement = match gap <= NOISE_MARGIN * noise {
        true => "which is within that noise",
        false => "which is beyond that noise, so state is probably missing too",
    };
    format!("at step {last} they differ by up to {noise:.1e}, and the unbroken run by {gap:.1e}, {judgement}")
}

/// Explains the earliest observations that differ. Those in `noise` differ anyway, as the time of day does.
fn causes(differences: &[Difference], noise: &[Difference]) -> Option<Vec<String>> {
    let is_noise = |name: &&String| noise.iter().any(|one| one.observed.contains(name));
    differences.iter().find_map(|difference| {
        let observed: Vec<&String> = difference.observed.iter().filter(|name| !is_noise(name)).collect();
        let under = |prefix: &str| {
            let names: Vec<_> = observed.iter().filter_map(|name| name.strip_prefix(prefix)).collect();
            (!names.is_empty()).then(|| names.join(", "))
        };
        let mut causes = Vec::new();
        causes.extend(under(UNREGISTERED).map(|names| format!("an unregistered object: {names}; register it")));
        causes.extend(under("rate/").map(|_| "the learning rate; register whatever sets it".to_owned()));
        causes.extend(under("generator/").map(|names| format!("a random stream of its own: {names}; register it")));
        causes.extend(under("data").map(|_| "the data order; iterate and register tensorkeep.Batches(loader)".into()));
        causes.extend(under("stream/").map(|names| {
            format!(
                "a global random stream: {names}; keep rng=True, and neither seed nor draw between restore and the loop"
            )
        }));
        causes.extend(under("variable/").map(|names| format!("an unregistered variable: {names}")));
        let label = |index| if index == 0 { "likely cause" } else { "or" };
        let lines = causes.iter().enumerate().map(|(index, cause)| format!("{}: {cause}", label(index)));
        (!causes.is_empty()).then(|| lines.collect())
    })
}
