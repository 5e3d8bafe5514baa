//! A store in a temporary directory, and the program pointed at it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;
use tensorkeep::{Attempt, Best, Checkpoint, Details, Dtype, Keep, Mode, Options, State, Status, Store, Value};

/// What differs from one test run to the next. Ids and times keep their width, so that tables stay aligned.
pub const FILTERS: [(&str, &str); 7] = [
    (r"\b[0-9a-f]{32}\b", "[id]"),
    (r"\b[0-9a-f]{8}\b", "[id    ]"),
    (r"\d{4}-\d\d-\d\dT[\d:.]+Z", "[time]"),
    (r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \+00:00", "[time]"),
    (r"\d{4}-\d\d-\d\d \d\d:\d\d", "[time          ]"),
    // The widths of these columns follow the stored sizes.
    (r"SIZE +ADDED", "SIZE    ADDED"),
    (r" +SIZE +STORED +SHARED", "   SIZE STORED SHARED"),
];

/// Stored sizes, which are the codec's business.
pub const ADDED_COLUMN: (&str, &str) = (r"(\d k?B) +[\d.]+ k?B", "$1  [added]");
pub const ADDED_FIELD: (&str, &str) = (r#"(?m)^(added +| *"added": )[\d.]+( k?B)?"#, "$1[added]");
pub const ANY_SIZE: (&str, &str) = (r" +[1-9][\d.]* k?B", " [size]");

/// Compares a transcript with its snapshot, after the usual filters and any others.
macro_rules! snapshot {
    ($transcript:expr $(, $filter:expr)*) => {
        let filters: Vec<_> = $crate::fixture::FILTERS.into_iter().chain([$($filter),*]).collect();
        insta::with_settings!({ filters => filters, omit_expression => true }, { insta::assert_snapshot!($transcript) });
    };
}
pub(crate) use snapshot;

pub struct Fixture {
    directory: TempDir,
    pub store: Store,
}

impl Fixture {
    /// The store is yet to be made, at the default location.
    pub fn empty() -> Self {
        let directory = TempDir::new().unwrap();
        let store = Store::open(directory.path().join(".tensorkeep")).unwrap();
        Self { directory, store }
    }

    /// The run `gpt2` holds steps 200 (its best), 400 and 500, and has dropped 100 and 300.
    pub fn trained() -> Self {
        let fixture = Self::empty();
        let best = Best { count: 1, by: "loss".into(), mode: Mode::Min };
        let options = Options {
            keep: Some(Keep { best: Some(best), ..Keep::last(2) }),
            config: serde_json::json!({"lr": 0.001, "layers": [64, 10]}).as_object().cloned(),
            labels: Some([("cat".into(), 0), ("dog".into(), 1)].into()),
            tags: vec!["baseline".into()],
            ..Options::default()
        };
        let attempt = Attempt::start(&fixture.store, "gpt2", options).unwrap();
        for (step, loss) in [(100, 2.5), (200, 0.123456), (300, 0.9), (400, 0.8), (500, 0.7)] {
            let metrics = [("loss".into(), loss)].into();
            let details = attempt.plan_save(Details { metrics, ..at(step) }).unwrap().unwrap();
            attempt.save(&weights(), &mut [filled(step as f32)], details).unwrap();
        }
        attempt.close(Status::Finished).unwrap();
        fixture
    }

    /// Saves a tensor that is full of `value`.
    pub fn save(&self, run: &str, value: f32, details: Details) -> Checkpoint {
        self.store.save(run, &weights(), &mut [filled(value)], details).unwrap()
    }

    /// Saves `state` with zeros in its tensors.
    pub fn save_state(&self, run: &str, state: &State) -> Checkpoint {
        let mut zeros: Vec<_> = state.tensors.iter().map(|tensor| vec![0u8; tensor.size() as usize]).collect();
        self.store.save(run, state, &mut zeros, Details::default()).unwrap()
    }

    /// The program's working directory.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Flips a bit in every file that one of the store's directories holds.
    pub fn damage(&self, directory: &str) {
        for (path, mut bytes) in files(&self.path().join(".tensorkeep").join(directory)) {
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
            fs::remove_file(&path).unwrap();
            fs::write(path, bytes).unwrap();
        }
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorkeep"));
        command.args(args).current_dir(self.path()).env("TZ", "UTC0");
        for variable in ["TENSORKEEP_STORE", "NO_COLOR", "CLICOLOR_FORCE"] {
            command.env_remove(variable);
        }
        command
    }

    pub fn run(&self, args: &[&str]) -> Output {
        self.command(args).output().unwrap()
    }

    pub fn json(&self, args: &[&str]) -> serde_json::Value {
        serde_json::from_slice(&self.command(args).arg("--json").output().unwrap().stdout).unwrap()
    }

    /// What each command line, split at spaces, prints and exits with.
    pub fn transcript(&self, lines: &[&str]) -> String {
        let entry = |line: &&str| {
            let output = self.run(&line.split(' ').collect::<Vec<_>>());
            let mut entry = format!("$ tensorkeep {}\n{}", line.escape_debug(), text(&output.stdout));
            if !output.stderr.is_empty() {
                entry += &format!("--- stderr\n{}", text(&output.stderr));
            }
            if !output.status.success() {
                entry += &format!("--- {}\n", output.status);
            }
            entry
        };
        let transcript = lines.iter().map(entry).collect::<Vec<_>>().join("\n");
        transcript.replace(self.path().canonicalize().unwrap().to_str().unwrap(), "[cwd]")
    }
}

pub fn at(step: u64) -> Details {
    Details { step: Some(step), ..Details::default() }
}

pub fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

/// Every file under `directory`, with its bytes.
pub fn files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let read =
        |path: PathBuf| if path.is_dir() { files(&path) } else { [(path.clone(), fs::read(path).unwrap())].into() };
    fs::read_dir(directory).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

fn weights() -> State {
    let mut state = State::default();
    state.tree = Value::dict([("weight", state.add_tensor(Dtype::FLOAT32, &[100, 50]).unwrap())]);
    state
}

fn filled(value: f32) -> Vec<u8> {
    value.to_le_bytes().repeat(100 * 50)
}
