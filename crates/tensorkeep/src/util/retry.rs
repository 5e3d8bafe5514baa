//! The pauses between tries of something that failed.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// Doubles from about `first` to about `longest`. Each is partly random, so that ranks that were turned away together
/// do not come back together.
pub(crate) fn pauses(first: Duration, longest: Duration) -> impl Iterator<Item = Duration> + Send {
    // The jitter adds up to the pause itself.
    ExponentialBuilder::new()
        .with_min_delay(first / 2)
        .with_max_delay(longest / 2)
        .with_jitter()
        .without_max_times()
        .build()
}
