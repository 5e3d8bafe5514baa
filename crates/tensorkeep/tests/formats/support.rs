//! Makes files by hand, and reads them whole.

use std::io::{Read, Seek, Write};
use std::sync::Arc;

use flate2::{Compression, write::DeflateEncoder};
use tensorkeep::formats::{self, Format, TensorFile, explain_unknown};
use tensorkeep::{Error, ErrorKind, Result, State, Target, Watcher};

pub struct Quiet;

impl Watcher for Quiet {}

pub fn open(bytes: &[u8]) -> Result<TensorFile> {
    let bytes = Arc::new(bytes.to_vec());
    TensorFile::open(bytes.clone(), "the.file")?.ok_or_else(|| explain_unknown(&*bytes, "the.file"))
}

pub fn read(file: &TensorFile, tensor: usize, offset: u64, length: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0xee; length as usize];
    file.read(vec![Target { tensor, offset, bytes: &mut bytes }], &Quiet).map(|()| bytes)
}

pub fn tensors(file: &TensorFile) -> Result<Vec<Vec<u8>>> {
    file.state().tensors.iter().enumerate().map(|(index, tensor)| read(file, index, 0, tensor.size())).collect()
}

#[track_caller]
pub fn assert_refused(bytes: &[u8], kind: ErrorKind, cause: &str) {
    let error: Error = open(bytes).and_then(|file| tensors(&file)).expect_err("it was read");
    assert_eq!(*error.kind(), kind, "{error}");
    assert!([cause, "the.file", "\nhint: "].iter().all(|part| error.to_string().contains(part)), "{error}");
}

/// One test for each file that must be refused.
macro_rules! refused {
    ($($name:ident: $bytes:expr => $kind:ident, $cause:literal;)*) => {$(
        #[test]
        fn $name() {
            crate::support::assert_refused(&$bytes[..], tensorkeep::ErrorKind::$kind, $cause);
        }
    )*};
}
pub(crate) use refused;

pub fn write(format: Format, state: &State, data: &[Vec<u8>]) -> Vec<u8> {
    let read = |targets: Vec<Target>| {
        for Target { tensor, offset, bytes } in targets {
            bytes.copy_from_slice(&data[tensor][offset as usize..][..bytes.len()]);
        }
        Ok(())
    };
    let (mut file, mut bytes) = (tempfile::tempfile().unwrap(), Vec::new());
    formats::write(format, state, &state.tree, &read, &mut file, &Quiet).unwrap();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    bytes
}

pub fn safetensors(header: &str, data: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![1; data]].concat()
}

pub fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

pub fn zip(entries: &[(&str, &[u8])], is_deflated: bool) -> Vec<u8> {
    let (mut file, mut directory) = (Vec::new(), Vec::new());
    let word = |number: usize| (number as u32).to_le_bytes();
    for (name, data) in entries {
        let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
        let stored =
            if is_deflated { encoder.write_all(data).and_then(|()| encoder.finish()).unwrap() } else { data.to_vec() };
        let kind = [20, 0, 0, 0, if is_deflated { 8 } else { 0 }, 0, 0, 0, 0, 0];
        let sizes =
            [crc32fast::hash(data).to_le_bytes(), word(stored.len()), word(data.len()), word(name.len())].concat();
        directory
            .extend([&b"PK\x01\x02\x14\0"[..], &kind, &sizes, &[0; 10], &word(file.len()), name.as_bytes()].concat());
        file.extend([&b"PK\x03\x04"[..], &kind, &sizes, name.as_bytes(), &stored].concat());
    }
    let end = [word(0), word(entries.len() * 0x10001), word(directory.len()), word(file.len())].concat();
    [&file[..], &directory, b"PK\x05\x06", &end, &[0, 0]].concat()
}

/// `bytes` with `new` written at `offset` from the last place that holds `marker`.
pub fn patched(mut bytes: Vec<u8>, marker: &[u8], offset: usize, new: &[u8]) -> Vec<u8> {
    let at = bytes.windows(marker.len()).rposition(|found| found == marker).unwrap() + offset;
    bytes[at..][..new.len()].copy_from_slice(new);
    bytes
}

/// The instructions for a view of storage "0", which holds `count` 16-bit integers.
pub fn view(count: u64, first: u64, shape: &[u64], strides: &[u64]) -> Vec<u8> {
    let numbers = |numbers: &[u64]| numbers.iter().map(|number| format!("I{number}\n")).collect::<String>();
    let storage = format!("(U\x07storagectorch\nShortStorage\nU\x010U\x03cpuI{count}\ntQ");
    let (shape, strides) = (numbers(shape), numbers(strides));
    format!("ctorch._utils\n_rebuild_tensor_v2\n({storage}I{first}\n({shape}t({strides}tI00\n}}tR").into_bytes()
}

pub fn counting(count: u64) -> Vec<u8> {
    (0..count).flat_map(|number| (number as u16).to_le_bytes()).collect()
}

/// An archive whose storage counts up from zero.
pub fn torch(instructions: &[u8], count: u64) -> Vec<u8> {
    zip(&[("a/data.pkl", &[instructions, b"."].concat()), ("a/data/0", &counting(count))], false)
}

pub fn legacy(instructions: &[u8], count: u64) -> Vec<u8> {
    let start = b"L119547037146038801333356L\n.M\xe9\x03.}.";
    [start, instructions, b".]U\x010a.", &count.to_le_bytes(), &counting(count)].concat()
}
