//! A snapshot's memory still holds the save before, which must never pass for the new state.

use tensorkeep::{Attempt, Details, ErrorKind, Result, Snapshot};

use crate::support::*;

fn save_snapshot(attempt: &Attempt, snapshot: Snapshot) -> Result<()> {
    attempt.save_in_background(snapshot, attempt.plan_save(Details::default())?.unwrap())?;
    attempt.wait()
}

fn filled(attempt: &Attempt, seeds: &[u64], tensors: &[usize]) -> Snapshot {
    let (state, mut bytes) = state_of(seeds);
    let mut snapshot = attempt.snapshot(state).unwrap();
    snapshot.fill(&mut bytes, tensors, &Warnings::default()).unwrap();
    snapshot
}

/// As a device would.
fn write_directly(snapshot: &Snapshot, tensor: usize, bytes: &[u8]) {
    // SAFETY: the bytes are no more than the tensor takes, and nothing else uses the snapshot.
    unsafe { snapshot.memory().address().add(snapshot.offsets()[tensor]).copy_from(bytes.as_ptr(), bytes.len()) };
}

#[test]
fn a_snapshot_that_is_not_wholly_filled_is_refused() {
    let place = Place::new();
    let attempt = attempt(&place.open(), "run", 5).unwrap();
    let leavings: [fn(&mut Snapshot); 4] = [
        |_| {},
        |snapshot| _ = snapshot.fill(&mut [noise(3, SIZE), noise(4, 10)], &[1], &Warnings::default()).unwrap_err(),
        |snapshot| _ = snapshot.memory(),
        |snapshot| write_directly(snapshot, 1, &noise(4, SIZE / 2)),
    ];
    for leave in leavings {
        save_snapshot(&attempt, filled(&attempt, &[1, 2], &[0, 1])).unwrap();
        let mut snapshot = filled(&attempt, &[3, 4], &[0]);
        leave(&mut snapshot);
        let error = save_snapshot(&attempt, snapshot).unwrap_err();
        assert_eq!(*error.kind(), ErrorKind::Invalid);
        assert!(error.message().starts_with("tensor 1 (4) "), "{error}");
        assert_eq!(load(&place.open(), "run").unwrap(), [1, 2]);
    }
}

#[test]
fn a_tensor_may_be_written_directly() {
    let place = Place::new();
    let attempt = attempt(&place.open(), "run", 1).unwrap();
    for seeds in [[1, 2], [3, 2]] {
        let snapshot = filled(&attempt, &seeds, &[0]);
        write_directly(&snapshot, 1, &noise(2, SIZE));
        save_snapshot(&attempt, snapshot).unwrap();
        assert_eq!(load(&place.open(), "run").unwrap(), seeds);
    }
}

#[test]
fn a_background_save_takes_any_source_in_place_of_one() {
    let place = Place::new();
    let (attempt, (state, bytes)) = (attempt(&place.open(), "run", 1).unwrap(), state_of(&[1, 2]));
    attempt
        .save_in_background_from(
            tensorkeep::Contents::Whole(state),
            bytes,
            attempt.plan_save(Details::default()).unwrap().unwrap(),
        )
        .unwrap();
    attempt.wait().unwrap();
    assert_eq!(load(&place.open(), "run").unwrap(), [1, 2]);
}
