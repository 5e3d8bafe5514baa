//! A long run gives its space back without a manual clean-up.

use crate::support::*;

/// Checks after each of the last saves, so that the bound does not depend on where the run stops.
fn assert_stays_small(seeds_at: fn(u64) -> Vec<u64>) {
    let stored = |place: &Place| place.bytes_in("packs") + place.bytes_in("manifests");
    let place = Place::new();
    let attempt = attempt(&place.open(), "run", 2).unwrap();
    for step in 1..=500 {
        save_step(&attempt, step, &seeds_at(step)).unwrap();
        if step > 480 {
            let needed = stored(&store_of(&[("run", &seeds_at(step - 1)), ("run", &seeds_at(step))]));
            assert!(stored(&place) * 4 <= needed * 5, "{} bytes for {needed} at step {step}", stored(&place));
        }
    }
    assert_eq!(assert_intact(&place), [seeds_at(499), seeds_at(500)].concat().into_iter().collect());
    assert!(place.path(&entry_key(500)).exists());
    assert!(place.keys("summaries").iter().filter(|key| !key.ends_with("reserve")).count() <= 2);
}

#[test]
fn when_every_tensor_changes() {
    assert_stays_small(|step| (0..4).map(|tensor| 4 * step + tensor).collect());
}

#[test]
fn when_most_tensors_are_frozen() {
    assert_stays_small(|step| (0..18).chain([100 + 2 * step, 101 + 2 * step]).collect());
}

#[test]
fn when_tensors_freeze_one_after_another() {
    // Each that freezes is the last live chunk of its pack.
    assert_stays_small(|step| (0..12).map(|tensor| 12 * step.min(45 * tensor + 1) + tensor).collect());
}
