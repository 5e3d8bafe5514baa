//! Windows. The functions are documented in `unix.rs`.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, ErrorKind as Cause, Seek, SeekFrom};
use std::os::windows::fs::{FileExt as _, MetadataExt, OpenOptionsExt};
use std::path::Path;

/// This flag is needed to open a directory.
const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;
const ERROR_INVALID_FUNCTION: i32 = 1;
const ERROR_NOT_SUPPORTED: i32 = 50;

pub(crate) const NO_ROOM: &[i32] = &[libc::ENOSPC];

pub(crate) trait FileExt {
    /// Unlike on Unix, this moves the file's position.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < buffer.len() {
            match self.read_at(&mut buffer[done..], offset + done as u64)? {
                0 => return Err(Cause::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }
}

impl FileExt for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.seek_read(buffer, offset)
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut file = self;
        let position = file.stream_position()?;
        file.seek(SeekFrom::Start(offset))?;
        io::Write::write_all(&mut file, bytes)?;
        file.seek(SeekFrom::Start(position)).map(drop)
    }
}

/// Returns the C library's error number, which is the one that Python's `OSError` uses.
pub(crate) fn errno_of(cause: &io::Error) -> Option<i32> {
    Some(match cause.kind() {
        Cause::StorageFull | Cause::QuotaExceeded => libc::ENOSPC,
        Cause::PermissionDenied => libc::EACCES,
        Cause::NotFound => libc::ENOENT,
        Cause::NotADirectory => libc::ENOTDIR,
        Cause::ReadOnlyFilesystem => libc::EROFS,
        Cause::TimedOut => libc::ETIMEDOUT,
        _ => libc::EIO,
    })
}

pub(crate) fn not_a_directory() -> io::Error {
    Cause::NotADirectory.into()
}

pub(crate) fn host_name() -> String {
    std::env::var("COMPUTERNAME").unwrap_or_default()
}

/// This is not checked on Windows, so a dead writer's files are deleted only once they are old.
pub(crate) fn has_exited(_: u32) -> bool {
    false
}

/// Uses the creation time, since stable Rust cannot read a file's index.
pub(crate) fn identity(file: &Metadata) -> (u64, u64) {
    (0, file.creation_time())
}

pub(crate) fn times(file: &Metadata) -> [(i64, i64); 2] {
    const PER_SECOND: i64 = 10_000_000;
    let since_1970 = file.last_write_time() as i64 - 11_644_473_600 * PER_SECOND;
    [(since_1970.div_euclid(PER_SECOND), since_1970.rem_euclid(PER_SECOND) * 100); 2]
}

pub(crate) fn has_other_names(_: &Metadata) -> bool {
    false
}

pub(crate) fn is_executable(_: &Metadata) -> bool {
    false
}

pub(crate) fn make_executable(_: &mut OpenOptions) {}

/// A new file inherits its directory's access list.
pub(crate) fn share_like(_: &Path, _: &File) {}

pub(crate) fn sync_file(file: &File) -> io::Result<()> {
    file.sync_all()
}

pub(crate) fn sync_directory(path: &Path) -> io::Result<()> {
    let opened = OpenOptions::new().write(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path);
    match opened.and_then(|directory| directory.sync_all()) {
        // Only NTFS can sync a directory.
        Err(cause) if is_unsupported(&cause) || cause.kind() == Cause::PermissionDenied => Ok(()),
        synced => synced,
    }
}

pub(crate) fn close(_: File) -> io::Result<()> {
    Ok(())
}

pub(crate) fn is_unsupported(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(ERROR_INVALID_FUNCTION | ERROR_NOT_SUPPORTED))
}

pub(crate) fn rename_unless_taken(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::Error::from_raw_os_error(ERROR_NOT_SUPPORTED))
}

pub(crate) fn with_write_access(mut permissions: std::fs::Permissions, may_write: bool) -> std::fs::Permissions {
    permissions.set_readonly(!may_write);
    permissions
}

pub(crate) fn free_space(_: &Path) -> Option<u64> {
    None
}

pub(crate) fn is_in_memory(_: &Path) -> bool {
    false
}

pub(crate) fn process_id() -> u32 {
    std::process::id()
}

/// Windows sets no limit that matters.
pub(crate) fn open_file_limit() -> u64 {
    u64::MAX
}
