//! Finds what a mistyped name was meant to be.

/// Longer names are compared only for case and white space, since the distance takes quadratic time.
const MAX_COMPARED: usize = 200;

/// A "did you mean" hint for the known word nearest to `typed`, if one is near. `to_ref` turns that word into a ref.
pub(crate) fn did_you_mean<'a>(
    typed: &str,
    known: impl IntoIterator<Item = &'a str>,
    to_ref: impl FnOnce(&str) -> String,
) -> Option<String> {
    let typed = typed.trim().to_lowercase();
    let allowed = if typed.len() > MAX_COMPARED { 0 } else { (typed.chars().count() + 1) / 4 };
    let distance = |word: &str| {
        let word = word.trim().to_lowercase();
        let may_be_near = allowed > 0 && word.len() <= 2 * MAX_COMPARED;
        if may_be_near { strsim::osa_distance(&typed, &word) } else { usize::from(typed != word) * usize::MAX }
    };
    let (distance, nearest) = known.into_iter().map(|word| (distance(word), word)).min()?;
    (distance <= allowed).then(|| format!("did you mean {:?}?", to_ref(nearest)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_is_recognised_and_another_word_is_not() {
        let guess = |typed| did_you_mean(typed, ["gpt2", "resnet-50", "a"], str::to_owned);
        for (typed, meant) in [("gtp2", "gpt2"), (" GPT2", "gpt2"), ("gpt", "gpt2"), ("resnet_05", "resnet-50")] {
            assert_eq!(guess(typed), Some(format!("did you mean {meant:?}?")));
        }
        assert_eq!([guess("bert"), guess("b"), guess("")], [None, None, None]);
    }
}
