//! What is typed into the search of the runs: words of names and tags, and conditions such as `lr<1e-3`.

use maud::{Markup, html};
use tensorkeep::{RunCondition, RunRow};

use crate::parts;
use crate::query::Query;

const SIGNS: [char; 6] = ['<', '>', '=', '!', '≤', '≥'];

pub struct Search<'a> {
    /// In lower case.
    words: Vec<String>,
    /// Each as it was typed, too.
    conditions: Vec<(RunCondition, String)>,
    tag: Option<&'a str>,
    /// Why a term that looks like a condition is none.
    doubt: Option<String>,
}

impl<'a> Search<'a> {
    /// A term is a condition only if one of `runs` has its column.
    pub fn of(query: &'a Query, runs: &[RunRow]) -> Self {
        let mut search = Self { words: Vec::new(), conditions: Vec::new(), tag: query.get("tag"), doubt: None };
        for term in terms(query.get("q").unwrap_or_default()) {
            match term.contains(SIGNS).then(|| term.parse::<RunCondition>()) {
                Some(Ok(condition)) if runs.iter().any(|run| run.value(condition.column()).is_some()) => {
                    search.conditions.push((condition, term));
                    continue;
                }
                Some(Ok(condition)) => {
                    search.doubt = Some(format!("No run has a metric or a setting called {:?}.", condition.column()));
                }
                Some(Err(error)) => search.doubt = Some(format!("{}.", error.message())),
                None => {}
            }
            search.words.push(term.to_lowercase());
        }
        search
    }

    pub fn finds(&self, run: &RunRow) -> bool {
        let (name, tags) = (&run.overview.name, &run.overview.tags);
        let texts = || [name].into_iter().chain(tags);
        self.words.iter().all(|word| texts().any(|text| text.to_lowercase().contains(word)))
            && self
                .conditions
                .iter()
                .all(|(condition, term)| condition.holds_for(run) || texts().any(|text| spells(text, term)))
            && self.tag.is_none_or(|wanted| tags.iter().any(|tag| tag == wanted))
    }

    /// For when it finds nothing.
    pub fn advice(&self) -> Markup {
        html! {
            @if let Some(doubt) = &self.doubt { p.message { (doubt) } }
            p { (parts::sentence("Every word must be in a run's name or tags, and every condition, such as `lr<1e-3`, must hold.")) }
        }
    }
}

/// A run may be called `lr=0.1,seed=3` and have no config. It is not found by `lr=0`.
fn spells(text: &str, term: &str) -> bool {
    let is_within = |letter: char| letter.is_alphanumeric() || letter == '.';
    text.match_indices(term)
        .any(|(at, _)| !text[..at].ends_with(is_within) && !text[at + term.len()..].starts_with(is_within))
}

pub fn input(query: &Query) -> Markup {
    html! {
        input type="search" id="search" name="q" value=[query.get("q")] data-address placeholder="Name, tag, or lr<1e-3"
            aria-label="Search the runs by name, tag, setting or metric" autocomplete="off" autocapitalize="off" spellcheck="false";
    }
}

/// Splits at spaces, and at commas and `and` between conditions. Quotes and brackets keep a text whole.
fn terms(typed: &str) -> Vec<String> {
    let (mut words, mut word, mut closing) = (Vec::new(), String::new(), None);
    for (position, letter) in typed.char_indices().chain([(typed.len(), ' ')]) {
        let rest = &typed[typed.len().min(position + letter.len_utf8())..];
        let starts_text = word.is_empty() || word.ends_with(SIGNS);
        // The comma of `1,000` separates nothing.
        let is_separator = letter == ',' && !rest.starts_with(|next: char| next.is_ascii_digit());
        match closing {
            Some(end) if letter == end => {
                word.extend((end == ']').then_some(end));
                closing = None;
            }
            Some(_) => word.push(letter),
            None if letter.is_whitespace() || is_separator => words.push(std::mem::take(&mut word)),
            None => {
                let pairs = [('"', '"'), ('\'', '\''), ('“', '”'), ('[', ']')];
                closing = pairs
                    .into_iter()
                    .find_map(|(start, end)| (starts_text && start == letter && rest.contains(end)).then_some(end));
                word.extend(closing.is_none_or(|end| end == ']').then_some(letter));
            }
        }
    }
    let has_signs = typed.contains(SIGNS);
    let mut terms: Vec<String> = Vec::new();
    for word in words.into_iter().filter(|word| !word.is_empty()) {
        match terms.last_mut() {
            Some(last) if last.ends_with(SIGNS) || word.starts_with(SIGNS) => *last += &word,
            _ if has_signs && ["and", "AND", "&", "&&"].contains(&&*word) => {}
            _ => terms.push(word),
        }
    }
    terms
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conditions_are_found_however_they_are_spaced() {
        for typed in
            ["lr<1e-3 depth>=12", " lr < 1e-3,depth >=12 ", "lr< 1e-3 and depth\u{a0}>= 12", "lr<1e-3, depth>=12,"]
        {
            assert_eq!(terms(typed), ["lr<1e-3", "depth>=12"], "{typed}");
        }
        assert_eq!(
            terms(r#""val loss"<1 model='a, b' betas=[0.9, 0.99]"#),
            ["val loss<1", "model=a, b", "betas=[0.9, 0.99]"]
        );
        assert_eq!(terms("ann's \"sweep and steps"), ["ann's", "\"sweep", "and", "steps"]);
        assert_eq!(terms("steps>1,000"), ["steps>1,000"]);
    }
}
