//! When a save is due.

use std::num::NonZeroU64;
use std::time::Instant;

use crate::util::period::Period;

/// How often to save.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Every {
    /// At the multiples of this many steps, or at the first tick after one that was skipped.
    Steps(NonZeroU64),
    /// At the first tick of a new step, once this long has passed since the last save.
    Period(Period),
}

impl Every {
    /// `before` is the step of the last tick, save or restore.
    pub(super) fn is_due(self, step: u64, before: Option<u64>, last_save: Instant) -> bool {
        match self {
            // Ticks between two optimizer steps repeat the number, and hold nothing new.
            Self::Steps(_) if before == Some(step) => false,
            Self::Period(_) if before.unwrap_or(0) == step => false,
            Self::Steps(stride) => step % stride == 0 || before.is_some_and(|before| before / stride < step / stride),
            Self::Period(period) => last_save.elapsed() >= period.duration(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due_among(stride: u64, steps: &[u64]) -> Vec<u64> {
        let every = Every::Steps(NonZeroU64::new(stride).unwrap());
        let before = [None].into_iter().chain(steps.iter().copied().map(Some));
        steps
            .iter()
            .zip(before)
            .filter(|(step, before)| every.is_due(**step, *before, Instant::now()))
            .map(|(step, _)| *step)
            .collect()
    }

    #[test]
    fn each_multiple_is_due_once() {
        assert_eq!(due_among(2, &[1, 2, 2, 3, 4, 4]), [2, 4]);
    }

    #[test]
    fn a_skipped_multiple_is_made_up_for() {
        assert_eq!(due_among(10, &[13, 17, 21, 25, 45]), [21, 45]);
    }
}
