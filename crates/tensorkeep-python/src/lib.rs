//! `tensorkeep._engine`: converts arguments and errors, and releases the GIL. Records cross as the JSON of `--json`.

mod attempt;
mod call;
mod folder;
mod group;
mod memory;
mod ranks;
mod reader;
mod recorder;
mod source;
mod store;
mod tracker;
mod tree;
mod watch;

use pyo3::prelude::*;

#[pymodule]
mod _engine {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::attempt::{Attempt, Keep, Pending, Snapshot, Staging, Transfer};
    #[pymodule_export]
    use crate::folder::Folder;
    #[pymodule_export]
    use crate::group::from_leader;
    #[pymodule_export]
    use crate::ranks::{RankWriter, WritePlan, commit_parts};
    #[pymodule_export]
    use crate::reader::Reader;
    #[pymodule_export]
    use crate::recorder::Recorder;
    #[pymodule_export]
    use crate::store::Store;
    #[pymodule_export]
    use crate::tracker::{Globs, Tracker};
    #[pymodule_export]
    use crate::tree::{Slot, Tagged};
    #[pymodule_export]
    use crate::watch::Watch;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const MAX_DEPTH: usize = tensorkeep::MAX_DEPTH;
    #[pymodule_export]
    const CHUNK_SIZE: usize = tensorkeep::CHUNK_SIZE;

    /// The hash of a chunk, in hexadecimal.
    #[pyfunction]
    fn chunk_hash(data: &[u8]) -> String {
        tensorkeep::Digest::of(data).to_string()
    }

    /// The size of an element of each dtype, by name.
    #[pyfunction]
    fn dtypes() -> std::collections::HashMap<&'static str, usize> {
        tensorkeep::Dtype::all().iter().map(|dtype| (dtype.name(), dtype.size())).collect()
    }

    #[pyfunction]
    fn display_size(size: u64) -> String {
        tensorkeep::display::size(size)
    }

    #[pyfunction]
    fn run_name_for(command: Vec<String>) -> String {
        tensorkeep::run_name_for(&command)
    }

    /// Runs the command line, and returns its exit status.
    #[pyfunction]
    fn main(py: Python, arguments: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| tensorkeep_cli::run(arguments))
    }
}
