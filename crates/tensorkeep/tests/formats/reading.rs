//! Partial reads, CRCs and segments.

use std::sync::Arc;

use tensorkeep::formats::{DiskFile, Format, TensorFile};
use tensorkeep::{Dtype, ErrorKind, State, Value, Watcher};

use crate::support::{Quiet, counting, legacy, npy, open, patched, read, tensors, torch, view, write, zip};

fn tuple(items: &[Vec<u8>]) -> Vec<u8> {
    [b"(", &items.concat()[..], b"t"].concat()
}

#[test]
fn damage_outside_the_bytes_that_are_read_is_noticed() {
    let file = open(&patched(torch(&view(100, 0, &[2], &[1]), 100), &[98, 0, 99, 0], 0, &[0])).unwrap();
    for _ in 0..2 {
        assert!(read(&file, 0, 0, 2).unwrap_err().is_damage());
    }
    assert!(file.check(&Quiet).unwrap_err().is_damage());
}

#[test]
fn a_range_outside_a_tensor_is_refused() {
    let file = open(&torch(&view(4, 0, &[2], &[1]), 4)).unwrap();
    for (tensor, offset) in [(0, 3), (0, u64::MAX), (1, 0)] {
        assert_eq!(*read(&file, tensor, offset, 2).unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[test]
fn a_deflated_array_is_read_in_any_order() {
    let data = counting(50_000);
    let file = open(&zip(&[("a.npy", &npy("'<u2'", "(50000,)", &data))], true)).unwrap();
    for offset in [70_001, 80_000, 3, 99_000] {
        assert_eq!(read(&file, 0, offset, 1000).unwrap(), data[offset as usize..][..1000]);
    }
    assert_eq!(file.segments(), []);
}

#[test]
fn a_shared_storage_is_cut_at_the_bounds_of_its_views() {
    let views =
        [view(20, 10, &[4], &[1]), view(20, 2, &[2, 3], &[3, 1]), view(20, 3, &[2], &[1]), view(20, 0, &[2], &[9])];
    let bytes = legacy(&tuple(&views), 20);
    let start = bytes.len() as u64 - 40;
    let cuts: Vec<_> = open(&bytes).unwrap().segments().iter().map(|cut| (cut.offset - start, cut.length)).collect();
    assert_eq!(cuts, [(0, 4), (4, 12), (16, 4), (20, 8), (28, 12)]);
}

#[test]
fn views_that_differ_only_in_an_idle_stride_are_tied() {
    let file = open(&torch(&tuple(&[view(4, 0, &[1, 4], &[4, 1]), view(4, 0, &[1, 4], &[1, 1])]), 4)).unwrap();
    assert_eq!(file.state().tree, Value::Tuple(vec![Value::Tensor(0); 2]));
}

#[test]
fn a_tensor_larger_than_any_batch_goes_to_disk_and_back() {
    let mut state = State::default();
    let data = [vec![7; 3], counting(1001).repeat(35_000)];
    let (odd, large) = (state.add_tensor(Dtype::UINT8, &[3]), state.add_tensor(Dtype::FLOAT16, &[35_000, 1001]));
    state.tree = Value::List(vec![odd.unwrap(), large.unwrap()]);
    let disk = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&disk, write(Format::Torch, &state, &data)).unwrap();
    let open = || TensorFile::open(Arc::new(DiskFile::open(disk.path()).unwrap()), "large").unwrap().unwrap();
    assert!(tensors(&open()).unwrap() == data);
    open().check(&Quiet).unwrap();
}

#[test]
fn more_entries_than_a_plain_zip_can_count() {
    let mut state = State::default();
    state.tree = Value::List(vec![state.add_tensor(Dtype::UINT8, &[1]).unwrap(); 66_000]);
    let file = open(&write(Format::Npz, &state, &[vec![9]])).unwrap();
    assert_eq!((file.state().tensors.len(), read(&file, 65_999, 0, 1).unwrap()), (66_000, vec![9]));
}

#[test]
fn a_watcher_can_stop_a_check() {
    struct Stop;
    impl Watcher for Stop {
        fn interrupted(&self) -> bool {
            true
        }
    }
    assert_eq!(*open(&torch(b"N", 4)).unwrap().check(&Stop).unwrap_err().kind(), ErrorKind::Interrupted);
}
