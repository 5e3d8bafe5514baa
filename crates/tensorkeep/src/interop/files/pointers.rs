//! Recognises the pointer files that the trainer integrations leave in place of checkpoints.

use serde::Deserialize;

use super::{FileEntry, Files};
use crate::util::error::{Error, ErrorKind, Result};

const IN_DIRECTORY: &str = "tensorkeep-pointer.json";
const FIRST_IN_ZIP: &[u8] = b"tensorkeep-pointer/data.pkl";
const FIRST_NAME_AT: usize = 30;
const MAX_SIZE: u64 = 1 << 20;

#[derive(Deserialize)]
struct Pointer {
    store: String,
    run: String,
    id: Option<String>,
}

fn read(entry: &FileEntry) -> Result<Option<Pointer>> {
    let mut bytes = vec![0; entry.size as usize];
    entry.bytes.read(vec![(0, &mut bytes)])?;
    let is_pointer =
        entry.path == IN_DIRECTORY || bytes.get(FIRST_NAME_AT..).is_some_and(|rest| rest.starts_with(FIRST_IN_ZIP));
    let parse = |start| Pointer::deserialize(&mut serde_json::Deserializer::from_slice(&bytes[start..])).ok();
    Ok((0..bytes.len()).take_while(|_| is_pointer).filter(|&start| bytes[start] == b'{').find_map(parse))
}

impl Files {
    /// Fails for a pointer, since a copy of it would be mistaken for a copy of its checkpoint.
    pub(crate) fn refuse_pointer(&self) -> Result<()> {
        let entry = self.single().or_else(|| self.get(IN_DIRECTORY)).filter(|entry| entry.size <= MAX_SIZE);
        let Some(Pointer { store, run, id }) = entry.map(read).transpose()?.flatten() else { return Ok(()) };
        Err(Error::new(ErrorKind::Unsupported, format!("{} is only a pointer to a checkpoint", self.location))
            .hint(format!("use the ref {:?} of the store {store:?}; `push` and `export` copy it", id.unwrap_or(run))))
    }
}
