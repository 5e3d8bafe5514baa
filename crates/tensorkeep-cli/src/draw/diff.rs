//! What differs between two states. What is identical is only counted.

use tensorkeep::{Diff, Distance, TensorDiff, ValueDiff, Verdict};

use super::Column::{Left, Right};
use super::{Page, Table, Text, display, style};

/// How many values to list: they may be a vocabulary's.
const VALUES: usize = 20;

const VERDICTS: [(Verdict, &str); 5] = [
    (Verdict::Changed, "changed"),
    (Verdict::Reshaped, "reshaped"),
    (Verdict::Added, "added"),
    (Verdict::Removed, "removed"),
    (Verdict::Identical, "identical"),
];

pub fn diff(page: &mut Page, diff: &Diff) {
    let mut table = Table::new([Left(""), Left("TENSOR"), Left("TYPE"), Right("MAX ABS"), Right("RELATIVE"), Left("")]);
    let mut counts = Vec::new();
    for (verdict, word) in VERDICTS {
        let those: Vec<_> = diff.tensors.iter().filter(|tensor| tensor.verdict == verdict).collect();
        counts.extend((!those.is_empty()).then(|| format!("{} {word}", those.len())));
        those.into_iter().filter(|_| verdict != Verdict::Identical).for_each(|tensor| table.row(row(word, tensor)));
    }
    if diff.tensors.iter().any(|tensor| tensor.verdict != Verdict::Identical) {
        table.draw(page);
        page.line("");
    }
    if !diff.values.is_empty() {
        values(page, "VALUE", &diff.values, VALUES);
    }
    if !diff.config.is_empty() {
        values(page, "CONFIG", &diff.config, usize::MAX);
    }
    let tensors = if counts.is_empty() { "none".into() } else { counts.join(", ") };
    page.line(format!("Tensors: {tensors}. Other values that differ: {}.", diff.values.len()));
}

fn row(word: &str, tensor: &TensorDiff) -> [Text; 6] {
    let TensorDiff { path, distance, .. } = tensor;
    let figure =
        |pick: fn(&Distance) -> Option<f64>| display::optional(distance.as_ref().and_then(pick).map(display::rounded));
    let non_finite = distance.as_ref().map(|distance| distance.non_finite).filter(|count| *count > 0);
    [
        Text::styled(word, style::NOTABLE),
        path.into(),
        tensor.types().into(),
        figure(|distance| Some(distance.max_abs)).into(),
        figure(|distance| distance.relative).into(),
        Text::styled(display::optional(non_finite.map(|count| format!("{count} NaN or infinite"))), style::BAD),
    ]
}

fn values(page: &mut Page, heading: &'static str, values: &[ValueDiff], most: usize) {
    let mut table = Table::new([Left(heading), Left("A"), Left("B")]);
    let cell = |value: &Option<String>| {
        value.as_ref().map_or(Text::styled("absent", style::FAINT), |value| display::brief(value).into())
    };
    for ValueDiff { path, before, after, .. } in values.iter().take(most) {
        table.row([path.into(), cell(before), cell(after)]);
    }
    if values.len() > most {
        table.row([Text::styled(format!("… {} more", values.len() - most), style::FAINT)]);
    }
    table.draw(page);
    page.line("");
}
