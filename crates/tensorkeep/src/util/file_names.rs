//! Reads steps, epochs and dates from the usual names of checkpoint files.

use std::ops::Range;

use jiff::civil::Date;

use super::error::{Error, Result};

const TENSOR_SUFFIXES: [&str; 8] = [".pth.tar", ".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".npz", ".npy"];
const OTHER_MODEL_SUFFIXES: [&str; 8] = [".pkl", ".pickle", ".joblib", ".onnx", ".h5", ".keras", ".ubj", ".msgpack"];

/// A step follows these words. The last two may also precede other numbers, such as dates.
const STEP_WORDS: [&str; 6] = ["step", "steps", "iter", "iteration", "checkpoint", "ckpt"];
const EPOCH_WORDS: [&str; 3] = ["epoch", "epochs", "ep"];
/// A number after one of these counts the parts of one checkpoint, or tells variants apart.
const PART_WORDS: [&str; 9] = ["of", "rank", "shard", "part", "rng", "random", "fold", "seed", "consolidated"];
/// A number after one of these is a score or a setting.
const MEASURE_WORDS: [&str; 7] = ["acc", "accuracy", "loss", "score", "reward", "lr", "bs"];
/// The name prefixes of files that accompany a model's weights.
const COMPANIONS: [&str; 8] = ["optim", "sched", "lr_sched", "scaler", "rng", "random", "sampler", "training_args"];

fn strip_any<'a>(name: &'a str, suffixes: &[&str]) -> Option<&'a str> {
    suffixes.iter().find_map(|suffix| {
        let (stem, end) = name.split_at_checked(name.len().checked_sub(suffix.len())?)?;
        end.eq_ignore_ascii_case(suffix).then_some(stem)
    })
}

pub(crate) fn has_tensor_suffix(name: &str) -> bool {
    strip_any(name, &TENSOR_SUFFIXES).is_some()
}

pub(crate) fn has_model_suffix(name: &str) -> bool {
    stem(name) != name
}

/// The name without its suffix, if that is one of a model file.
pub(crate) fn stem(name: &str) -> &str {
    strip_any(name, &TENSOR_SUFFIXES).or_else(|| strip_any(name, &OTHER_MODEL_SUFFIXES)).unwrap_or(name)
}

pub(crate) fn is_companion(name: &str) -> bool {
    COMPANIONS.iter().any(|start| name.to_lowercase().starts_with(start))
}

/// Whether a trainer's file of this name holds only what training needs. A model's own `scaler.pkl` is none.
pub(crate) fn is_only_for_training(name: &str) -> bool {
    const NAMES: &str = "optimizer.pt optimizer.pth optimizer.bin optimizer.safetensors scheduler.pt scheduler.pth \
        scheduler.bin scaler.pt rng_state.pth random_states.pkl sampler.bin dl_state_dict.bin training_args.bin \
        trainer_state.json";
    let Some((stem, suffix)) = name.rsplit_once('.') else { return false };
    // A number counts ranks or optimizers.
    let plain = format!("{}.{suffix}", stem.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_'));
    NAMES.split_whitespace().any(|known| known == plain)
}

/// Whether the file at this relative path is likely to hold a model's weights, in the format of any library.
pub(crate) fn is_weights(path: &str) -> bool {
    const MORE_SUFFIXES: [&str; 8] = [".ot", ".gguf", ".tflite", ".onnx_data", ".mlmodel", ".pb", ".distcp", ".cbm"];
    let is_of_tensorflow = path.contains(".data-0");
    (has_model_suffix(path) || is_of_tensorflow || strip_any(path, &MORE_SUFFIXES).is_some())
        && !is_only_for_training(path)
}

/// Whether the name marks the file as the last one written, like `last.ckpt` or `model_final.pth`.
pub(crate) fn says_last(name: &str) -> bool {
    words(name).iter().any(|word| matches!(word.as_str(), "last" | "latest" | "final"))
}

pub(crate) fn checkpoint_name(name: &str) -> Option<String> {
    Some(stem(name).replace(char::is_control, "_").chars().take(255).collect()).filter(|name: &String| !name.is_empty())
}

/// The runs of letters and of digits in a name's stem. `0.25` and `10k` are one word each.
pub(crate) fn words(name: &str) -> Vec<String> {
    let letters: Vec<char> = stem(name).to_lowercase().chars().collect();
    let kind = |c: &char| (c.is_ascii_digit(), c.is_alphabetic());
    let runs: Vec<String> = letters.chunk_by(|one, other| kind(one) == kind(other)).map(String::from_iter).collect();
    let (mut words, mut rest) = (Vec::new(), &runs[..]);
    while let [first, after @ ..] = rest {
        let mut length = 1;
        if is_digits(first) {
            length += if matches!(after, [point, next, ..] if point == "." && is_digits(next)) { 2 } else { 0 };
            length += usize::from(rest.get(length).is_some_and(|unit| unit == "k" || unit == "m"));
        }
        if first.starts_with(|c| kind(&c) != (false, false)) {
            words.push(rest[..length].concat());
        }
        rest = &rest[length..];
    }
    words
}

fn is_digits(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit())
}

/// Parses `500`, `500.0` or `0.5k`, but not `0.25`.
fn whole_number(word: &str) -> Option<u64> {
    let (number, zeros) =
        [("k", 3), ("m", 6), ("", 0)].into_iter().find_map(|(unit, zeros)| Some((word.strip_suffix(unit)?, zeros)))?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let fraction = Some(fraction.trim_end_matches('0')).filter(|digits| digits.len() <= zeros && !whole.is_empty())?;
    format!("{whole}{fraction:0<zeros$}").parse::<i64>().ok().map(|number| number as u64)
}

/// Finds the words that form a date, such as `20240115` or `2024-01-15`, with the numbers that follow it.
fn date_among(words: &[String]) -> Option<Range<usize>> {
    (0..words.len()).find_map(|start| {
        let date = match &words[start..] {
            [year, month, day, ..] if (year.len(), month.len(), day.len()) == (4, 2, 2) => {
                format!("{year}{month}{day}")
            }
            [digits, ..] if matches!(digits.len(), 8 | 12 | 14) => digits.get(..8)?.into(),
            _ => return None,
        };
        let is_date = date.parse::<Date>().is_ok_and(|date| (2015..2050).contains(&date.year()));
        let is_labelled = words[..start].last().is_some_and(|word| STEP_WORDS[..4].contains(&word.as_str()));
        let length = words[start..].iter().take_while(|word| is_digits(word) || *word == "t").count();
        (is_date && !is_labelled && length > 0).then_some(start..start + length)
    })
}

/// The numbers of the date and time in a name, as a sort key.
pub(crate) fn date_in(name: &str) -> Option<Vec<u64>> {
    let words = words(name);
    Some(words[date_among(&words)?].iter().filter_map(|word| word.parse().ok()).collect())
}

/// The words of a name, with `date` in place of a date's numbers so that they are not taken for steps.
fn undated_words(name: &str) -> Vec<String> {
    let mut words = words(name);
    if let Some(date) = date_among(&words) {
        words[date].fill("date".into());
    }
    words
}

fn number_after(name: &str, labels: &[&str]) -> Option<u64> {
    let words = undated_words(name);
    // The earlier label wins, so that `checkpoint-3-step-500` is at step 500.
    let numbers = words
        .windows(2)
        .filter_map(|pair| Some((labels.iter().position(|label| *label == pair[0])?, whole_number(&pair[1])?)));
    numbers.min().map(|(_, number)| number)
}

pub(crate) fn epoch_in(name: &str) -> Option<u64> {
    number_after(name, &EPOCH_WORDS)
}

/// The step that follows a word for it, as in `checkpoint-500` and `epoch=1-step=500.ckpt`.
pub(crate) fn labelled_step_in(name: &str) -> Option<u64> {
    number_after(name, &STEP_WORDS).filter(|_| !words(name).iter().any(|word| word == "of"))
}

/// Whether a date stands where the step would, as in `checkpoint-2024-01-15`.
pub(crate) fn is_dated_checkpoint(name: &str) -> bool {
    undated_words(name).windows(2).any(|pair| STEP_WORDS.contains(&pair[0].as_str()) && pair[1] == "date")
}

/// The labelled step, or else the number that ends a model file's stem, as in `model-500.pth` but not `resnet50.pth`.
pub(crate) fn step_in(name: &str) -> Option<u64> {
    labelled_step_in(name).or_else(|| {
        let (last, words) = (stem(name).rsplit(['-', '_']).next()?, undated_words(name));
        let label = words.iter().rev().nth(1).map_or("", String::as_str);
        // Numbered `.npy` files are parts of a whole, such as a joblib dump.
        let is_step = has_model_suffix(name)
            && !name.ends_with(".npy")
            && is_digits(last)
            && !EPOCH_WORDS.contains(&label)
            && !MEASURE_WORDS.contains(&label)
            && !words.iter().any(|word| PART_WORDS.contains(&word.as_str()));
        whole_number(words.last()?).filter(|_| is_step)
    })
}

/// Fails unless joining `path` to a directory stays inside it.
pub(crate) fn check_relative(path: &str) -> Result<()> {
    let forbidden: &[char] = if cfg!(windows) { &['\0', '\\', ':'] } else { &['\0'] };
    if path.contains(forbidden) || path.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(Error::damaged(format!("the file name {path:?} is not a plain relative path")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_read_from_the_usual_names() {
        let at_500 = "model-500.pth model_0000500.PT 500.pt checkpoint-500 global_step500 epoch=1-step=500.ckpt \
            epoch=1-step=500-v2.ckpt step=500-val_loss=0.25.ckpt iter_500.pth checkpoint_500.pth.tar 模型-500.pt \
            checkpoint-3-step-500.pt resnet50_500.joblib step_0.5k.pt step=500.0.ckpt 20240115_model_500.pt \
            checkpoint_20240115_step500.pt";
        assert_eq!((step_in("step_10k.pt"), step_in("step_20240115.pt")), (Some(10_000), Some(20_240_115)));
        at_500.split_whitespace().for_each(|name| assert_eq!(step_in(name), Some(500), "{name}"));
    }

    #[test]
    fn other_numbers_are_no_steps() {
        let without = "resnet50.pth model-00001-of-00002.safetensors checkpoint-00001-of-00002.bin rng_state_0.pth \
            epoch_3.pth epoch=3.ckpt loss-0.25.pt llama-3 a.pkl_01.npy last-v1.ckpt model-99999999999999999999.pt .pt \
            checkpoint-0.25.pt epoch_3_acc_91.pt model_20240115_093000.pt checkpoint_2024-01-15T09-30.pt imagenet_1k.pt \
            checkpoint_k.pt";
        without.split_whitespace().for_each(|name| assert_eq!(step_in(name), None, "{name}"));
    }

    #[test]
    fn paths_that_lead_outside_are_refused() {
        for path in ["", "/etc/x", "../x", "a/../../x", "a//b", ".", "a/", "a\0"] {
            assert!(check_relative(path).is_err(), "{path:?}");
        }
        assert!(check_relative("a/..b/c d.pt").is_ok());
    }
}
