//! Direct I/O for writing bulk data to a local disk.
//!
//! Filling the page cache costs more than encoding does, and pushes the training data out of it. Wherever direct I/O
//! is refused, or the file system is not known to do it well, buffered I/O is used instead.

use std::fs::File;
use std::io::{self, ErrorKind as Cause, Write};

use super::Scratch;
use crate::codec::copy_for_later;

/// Addresses, offsets and lengths are multiples of this.
const BLOCK: usize = 4096;
const WRITE_SIZE: usize = 2 << 20;
/// Files of fewer bytes than this use the page cache.
const MIN_DIRECT: usize = 256 << 10;

/// Writes a new file. Its start and its end go through the page cache.
pub(super) struct DirectWriter {
    file: File,
    phase: Phase,
}

enum Phase {
    Start { left: usize },
    Direct { buffer: Scratch, filled: usize },
    Buffered,
}

impl DirectWriter {
    pub fn new(file: File) -> Self {
        Self { file, phase: Phase::Start { left: MIN_DIRECT } }
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write_some(bytes)?..];
        }
        Ok(())
    }

    fn write_some(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.phase {
            Phase::Start { left: 0 } => {
                let mut buffer = Scratch::default();
                let is_direct = buffer.reserve(WRITE_SIZE).is_ok() && system::begin(&self.file);
                self.phase = if is_direct { Phase::Direct { buffer, filled: 0 } } else { Phase::Buffered };
                Ok(0)
            }
            Phase::Start { left } => {
                let count = bytes.len().min(*left);
                *left -= count;
                self.file.write_all(&bytes[..count]).map(|()| count)
            }
            Phase::Direct { buffer, filled } => {
                let (buffer, count) = (buffer.first(WRITE_SIZE), bytes.len().min(WRITE_SIZE - *filled));
                copy_for_later(&bytes[..count], &mut buffer[*filled..][..count]);
                *filled = (*filled + count) % WRITE_SIZE;
                if *filled == 0 && !write_directly(&self.file, buffer)? {
                    self.phase = Phase::Buffered;
                }
                Ok(count)
            }
            Phase::Buffered => self.file.write_all(bytes).map(|()| bytes.len()),
        }
    }

    /// The file, with all bytes written but not yet synced.
    pub fn finish(mut self) -> io::Result<File> {
        if let Phase::Direct { buffer, filled } = &mut self.phase {
            let (blocks, rest) = buffer.first(*filled).split_at(*filled / BLOCK * BLOCK);
            write_directly(&self.file, blocks)?;
            system::end(&self.file)?;
            self.file.write_all(rest)?;
        }
        Ok(self.file)
    }
}

/// Returns `false` if it had to fall back to buffered I/O.
fn write_directly(mut file: &File, blocks: &[u8]) -> io::Result<bool> {
    let written = match file.write(blocks) {
        Ok(count) if count == blocks.len() => return Ok(true),
        Err(cause) if matches!(cause.kind(), Cause::InvalidInput | Cause::Interrupted) => 0,
        other => other?,
    };
    system::end(file)?;
    file.write_all(&blocks[written..]).map(|()| false)
}

#[cfg(target_os = "linux")]
mod system {
    use std::fs::File;
    use std::io;

    use rustix::fs::{OFlags, fcntl_setfl, fstatfs};

    /// ext4, XFS, and the overlay that a container puts on those.
    const FILE_SYSTEMS: [i128; 3] = [0xef53, 0x5846_5342, 0x794c_7630];

    pub fn begin(file: &File) -> bool {
        let is_known = fstatfs(file).is_ok_and(|system| FILE_SYSTEMS.contains(&system.f_type.into()));
        is_known && fcntl_setfl(file, OFlags::DIRECT).is_ok()
    }

    pub fn end(file: &File) -> io::Result<()> {
        Ok(fcntl_setfl(file, OFlags::empty())?)
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::fs::File;

    pub fn begin(_: &File) -> bool {
        false
    }

    pub fn end(_: &File) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(12))]

        #[test]
        fn the_direct_path_agrees_with_the_ordinary_one(
            parts in prop::collection::vec(prop_oneof![0..3 * WRITE_SIZE / 2, Just(WRITE_SIZE), Just(MIN_DIRECT), 0..9usize], 1..6),
        ) {
            let mut bytes = vec![0; parts.iter().sum()];
            blake3::Hasher::new().finalize_xof().fill(&mut bytes);
            // The file goes beside the test binary, since the temporary directory may be in memory.
            let file = tempfile::NamedTempFile::new_in(std::env::current_exe()?.parent().unwrap())?;
            let (mut writer, mut rest) = (DirectWriter::new(file.reopen()?), &bytes[..]);
            parts.iter().try_for_each(|&length| writer.append(rest.split_off(..length).unwrap()))?;
            writer.finish()?.sync_all()?;

            prop_assert!(std::fs::read(file.path())? == bytes);
        }
    }
}
