//! Makes every Python that a command starts join a run. `python/tensorkeep/tracking/children.py` is the other end.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

/// This program may have been installed without the Python package, so it brings the file along.
const SITECUSTOMIZE: &str = include_str!("../../../../python/tensorkeep/tracking/bootstrap/sitecustomize.py");

/// An attempt that some Python tracks into.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Joined {
    pub store: String,
    pub run: String,
    pub attempt: String,
}

#[derive(Serialize)]
struct Settings<'a> {
    #[serde(flatten)]
    joined: &'a Joined,
    inputs: &'a BTreeMap<String, String>,
    launcher: &'a std::path::Path,
}

/// Makes each Python that `command` starts import tensorkeep, through a `sitecustomize` in `directory`.
pub fn import_at_start(command: &mut Command, directory: &std::path::Path) -> io::Result<()> {
    fs::write(directory.join("sitecustomize.py"), SITECUSTOMIZE)?;
    let mut path = env::join_paths([directory]).map_err(io::Error::other)?;
    // An empty entry would stand for the working directory.
    if let Some(others) = env::var_os("PYTHONPATH").filter(|others| !others.is_empty()) {
        path.extend([if cfg!(windows) { ";" } else { ":" }.as_ref(), others.as_os_str()]);
    }
    command.env("PYTHONPATH", path);
    Ok(())
}

/// A directory with a `sitecustomize`, in which the Pythons also leave word of what they joined.
pub struct Bootstrap(TempDir);

impl Bootstrap {
    /// `inputs` maps absolute paths to ids.
    pub fn attach(command: &mut Command, joined: &Joined, inputs: &BTreeMap<String, String>) -> io::Result<Self> {
        let directory = tempfile::Builder::new().prefix("tensorkeep-run-").tempdir()?;
        import_at_start(command, directory.path())?;
        let settings = serde_json::to_string(&Settings { joined, inputs, launcher: directory.path() })?;
        command.env("TENSORKEEP_TRACK", settings);
        Ok(Self(directory))
    }

    /// Makes the Pythons attach to the script's trainers. `python/tensorkeep/integrations/_launch.py` reads this.
    pub fn resume_trainers(&self, command: &mut Command, joined: &Joined, mirror: Option<&str>) {
        let settings = serde_json::json!({
            "store": joined.store,
            "run": joined.run,
            "mirror": mirror,
            "directory": self.0.path().to_string_lossy(),
        });
        command.env("TENSORKEEP_RESUME", settings.to_string());
    }

    pub fn directory(&self) -> PathBuf {
        self.0.path().into()
    }

    /// The file that appears once a trainer has been attached.
    pub fn attached_file(&self) -> PathBuf {
        self.0.path().join("attached")
    }

    /// Whether a trainer has saved and stopped for a signal. The exit status of `torchrun` does not tell.
    pub fn was_preempted(&self) -> bool {
        self.0.path().join("preempted").exists()
    }

    /// There are several if a script calls `track` itself, and none if no Python joined.
    pub fn joined(&self) -> BTreeSet<Joined> {
        let lines = fs::read_to_string(self.0.path().join("joined")).unwrap_or_default();
        lines.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}
