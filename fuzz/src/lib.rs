//! What every fuzz target does with the file that it makes of its input.

use std::sync::Arc;

use tensorkeep::formats::{TensorFile, explain_unknown};
use tensorkeep::{Target, Watcher};

/// The pickles that a legacy torch file begins with: the magic number, the version, and the system.
pub const LEGACY_START: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\x03.}.";

struct Quiet;

impl Watcher for Quiet {}

/// Opens the file and reads both ends of its tensors. Errors are fine, and panics are not.
pub fn exercise(parts: &[&[u8]]) {
    let bytes = Arc::new(parts.concat());
    let file = match TensorFile::open(bytes.clone(), "input") {
        Ok(Some(file)) => file,
        Ok(None) => return drop(explain_unknown(&*bytes, "input")),
        Err(_) => return,
    };
    let mut end = 0;
    for segment in file.segments() {
        assert!(segment.offset >= end, "segments overlap");
        end = segment.offset + segment.length;
    }
    assert!(end <= bytes.len() as u64, "a segment lies outside the file");

    let is_sound = file.check(&Quiet).is_ok();
    for (tensor, size) in file.state().tensors.iter().map(|tensor| tensor.size()).enumerate().take(64) {
        let mut buffer = vec![0; size.min(1001) as usize];
        for offset in [0, size - buffer.len() as u64] {
            let outcome = file.read(vec![Target { tensor, offset, bytes: &mut buffer }], &Quiet);
            // Without CRCs, a check does not inflate anything.
            assert!(outcome.is_ok() || !is_sound || bytes.starts_with(b"PK"), "a sound file fails: {outcome:?}");
        }
    }
}
