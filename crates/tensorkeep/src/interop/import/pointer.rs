//! The small file, or the link, in which a trainer names its latest checkpoint.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::util::environment::lossy_name;
use crate::util::error::{Result, file_error};
use crate::util::file_names;

const NAMES: [&str; 2] = ["last_checkpoint", "last_checkpoint.txt"];

const MAX_SIZE: u64 = 64 << 10;

pub(super) fn is_pointer(path: &Path) -> bool {
    (path.is_file() && NAMES.contains(&&*lossy_name(path))) || linked_name(path).is_some()
}

/// If a link such as `latest.pth` leads to a numbered checkpoint beside it, returns the name of that checkpoint.
fn linked_name(path: &Path) -> Option<String> {
    let name = lossy_name(&path.read_link().ok()?);
    let is_beside = path.with_file_name(&name).canonicalize().ok()? == path.canonicalize().ok()?;
    let is_numbered = |name: &str| file_names::step_in(name).or(file_names::epoch_in(name)).is_some();
    let own = lossy_name(path);
    (is_beside && is_numbered(&name) && file_names::says_last(&own) && !is_numbered(&own)).then_some(name)
}

/// Returns the name in the pointer, which may be empty. Only a path's last part counts, since directories get moved.
pub(super) fn read(path: &Path) -> Result<String> {
    if let Some(name) = linked_name(path) {
        return Ok(name);
    }
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_SIZE).read_to_end(&mut bytes));
    read.map_err(|cause| file_error("read", path, &cause))?;
    Ok(name_in(&bytes))
}

fn name_in(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let is_padding = |c: char| c.is_whitespace() || c.is_control() || matches!(c, '"' | '\'');
    let line = text.split(['\r', '\n']).map(|line| line.trim_matches(is_padding)).find(|line| !line.is_empty());
    line.and_then(|line| line.rsplit(['/', '\\']).find(|part| !part.is_empty())).unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_found_however_it_was_typed() {
        let utf16: Vec<u8> = "\u{feff}a b.pth\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let typed = ["a b.pth", "\u{feff}a b.pth\r\n", "\n /old/a b.pth \n\n", "\"C:\\out\\a b.pth\"\r", "x/a b.pth/"];
        for bytes in typed.map(str::as_bytes).into_iter().chain([&utf16[..]]) {
            assert_eq!(name_in(bytes), "a b.pth");
        }
        assert_eq!(name_in(b" \r\n\0\0"), "");
    }
}
