//! How far tensors moved, as a grid: a column for each layer, and a row for each kind of tensor in a layer.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use maud::{Markup, html};
use tensorkeep::{TensorDiff, Verdict, display};

use crate::parts::{self, number};

/// As many as the style sheet has colours.
const LEVELS: u8 = 8;

/// A stray tiny change must not press all others into one colour.
const MOST_DECADES: f64 = 6.0;

const ROWS: usize = 60;
const COLUMNS: usize = 200;

/// The norm of its change over its own, if that is a number above zero.
pub fn moved(tensor: &TensorDiff) -> Option<f64> {
    tensor.distance.as_ref()?.relative.filter(|relative| relative.is_finite() && *relative > 0.0)
}

/// Orders tensors by how much they deserve a look.
pub fn weight(tensor: &TensorDiff) -> f64 {
    match tensor.verdict {
        Verdict::Identical => -1.0,
        _ if has_non_finite(tensor) => f64::INFINITY,
        Verdict::Changed => moved(tensor).unwrap_or(0.0),
        _ => f64::MAX,
    }
}

fn has_non_finite(tensor: &TensorDiff) -> bool {
    tensor.distance.as_ref().is_some_and(|distance| distance.non_finite > 0)
}

/// Logarithmic, from the least change to the greatest.
pub struct Scale(Option<(f64, f64)>);

impl Scale {
    pub fn of(tensors: &[&TensorDiff]) -> Self {
        let changes = || tensors.iter().filter_map(|tensor| moved(tensor));
        let range = changes().reduce(f64::min).zip(changes().reduce(f64::max));
        // Changes that are much alike should look alike.
        Self(range.map(|(low, high)| (low.max(high / 10f64.powf(MOST_DECADES)).min(high / 10.0), high)))
    }

    pub fn class(&self, tensor: &TensorDiff) -> String {
        match (tensor.verdict, moved(tensor).zip(self.0)) {
            (Verdict::Identical, _) => "same".into(),
            _ if has_non_finite(tensor) => "broken".into(),
            (Verdict::Changed, Some((change, (low, high)))) => {
                let level = (change / low).ln() / (high / low).ln() * f64::from(LEVELS);
                format!("heat{}", (level.ceil() as u8).clamp(1, LEVELS))
            }
            (Verdict::Changed, None) => "unmeasured".into(),
            _ => "reshaped".into(),
        }
    }
}

/// `h.3.mlp.weight` is `h.*.mlp.weight` of layer 3. Later numbers, such as an expert's, share a cell.
fn place(path: &str) -> (String, Option<u64>) {
    let (mut kind, mut layer) = (String::new(), None);
    for piece in path.split_inclusive(['.', '/']) {
        let word = piece.trim_end_matches(['.', '/']);
        match word.parse::<u64>() {
            Ok(number) => {
                layer.get_or_insert(number);
                kind.extend(["*", &piece[word.len()..]]);
            }
            Err(_) => kind += piece,
        }
    }
    (kind, layer)
}

/// An optimizer's `state` is keyed by the position of each parameter, which is no layer.
fn numbered(tensors: &[&TensorDiff]) -> &'static str {
    let is_parameter = |tensor: &&TensorDiff| {
        let words = || tensor.path.split(['.', '/']);
        let position = words().position(|word| word.parse::<u64>().is_ok())?;
        Some(words().take(position).last() == Some("state"))
    };
    match [true, false].map(|wanted| tensors.iter().any(|tensor| is_parameter(tensor) == Some(wanted))) {
        [true, true] => "layer or parameter",
        [true, false] => "parameter",
        _ => "layer",
    }
}

pub fn picture(tensors: &[&TensorDiff], scale: &Scale) -> Markup {
    let mut rows: Vec<(String, BTreeMap<Option<u64>, &TensorDiff>)> = Vec::new();
    let (mut positions, mut layers) = (HashMap::new(), BTreeSet::new());
    for &tensor in tensors {
        let (kind, layer) = place(&tensor.path);
        let position = *positions.entry(kind.clone()).or_insert(rows.len());
        rows.extend((position == rows.len()).then(|| (kind, BTreeMap::new())));
        let cell = rows[position].1.entry(layer).or_insert(tensor);
        *cell = if weight(tensor) > weight(cell) { tensor } else { *cell };
        layers.extend(layer);
    }
    let is_cut = rows.len() > ROWS || layers.len() > COLUMNS;
    let layers: Vec<_> = layers.into_iter().take(COLUMNS).collect();
    let cell = |tensor: &TensorDiff, span: usize| {
        let how = match has_non_finite(tensor) {
            true => "not finite".into(),
            false => moved(tensor).map_or(tensor.verdict.to_string(), display::rounded),
        };
        html! {
            td.(scale.class(tensor)) colspan=[(span > 1).then_some(span)] title={ (tensor.path) ": " (how) } {
                span.unseen[layers.len() > 12 && span == 1] { (how) }
            }
        }
    };
    let has = |class: &str| tensors.iter().any(|tensor| scale.class(tensor) == class);
    let others = [
        ("same", "identical"),
        ("unmeasured", "changed, with no ratio"),
        ("reshaped", "added, removed or reshaped"),
        ("broken", "NaN or infinite"),
    ];
    html! {
        figure.card.padded {
            .scrolls { table.heatmap.labelled[layers.len() <= 12].dense[layers.len() > 64] {
                @if !layers.is_empty() { thead { tr {
                    th.stays { (numbered(tensors)) }
                    @for (position, layer) in layers.iter().enumerate() {
                        th scope="col" { @if position % layers.len().div_ceil(32) == 0 { span { (layer) } } }
                    }
                } } }
                tbody { @for (kind, cells) in rows.iter().take(ROWS) { tr {
                    th.stays scope="row" title=(kind) { (parts::path(kind)) }
                    @if let Some(tensor) = cells.get(&None) { (cell(tensor, layers.len())) }
                    @else { @for layer in &layers { @if let Some(tensor) = cells.get(&Some(*layer)) { (cell(tensor, 1)) } @else { td {} } } }
                } } }
            } }
            figcaption { ul.legend {
                @if let Some((low, high)) = scale.0 {
                    li { "‖to − from‖ / ‖from‖" }
                    li { (display::rounded(low)) span.ramp { @for level in 1..=LEVELS { i.(format!("heat{level}")) {} } } (display::rounded(high)) }
                }
                @for (class, meaning) in others { @if has(class) { li { i.swatch.(class) {} (meaning) } } }
                @if is_cut { li { "Not all " (number(tensors.len() as u64)) " tensors fit. The list has every one that differs." } }
            } }
        }
    }
}
