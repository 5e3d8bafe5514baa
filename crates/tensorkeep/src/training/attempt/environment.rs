//! Describes where and how a process was started.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::schema::record::{Config, Environment};

const SECRETS: &[&str] =
    &["token", "secret", "password", "passwd", "apikey", "credentials", "auth", "authorization", "cookie"];
const HIDDEN: &str = "***";

/// Looking at every file of a large tree on a network file system must not hold up training.
const GIT_TIMEOUT: Duration = Duration::from_secs(2);

impl Environment {
    /// Describes this machine and the git commit of `directory`. What looks like a secret in `command` is hidden.
    pub fn describe(command: &[String], directory: &Path, mut versions: BTreeMap<String, String>) -> Self {
        versions.insert("tensorkeep".into(), env!("CARGO_PKG_VERSION").into());
        let host = crate::util::system::host_name();
        Self { command: without_secrets(command), host, git_commit: git_commit(directory), versions }
    }

    /// Whether files that git tracks in the tree of `directory` have uncommitted changes, if git says so in time.
    pub fn is_git_dirty(directory: &Path) -> Option<bool> {
        let mut git = Command::new("git");
        git.args(["--no-optional-locks", "diff", "--quiet", "--no-ext-diff", "HEAD", "--"]).current_dir(directory);
        let mut git = git.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok()?;
        let started = Instant::now();
        while started.elapsed() < GIT_TIMEOUT {
            if let Some(status) = git.try_wait().ok()? {
                return status.code().filter(|code| *code <= 1).map(|code| code == 1);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let _ = git.kill().and_then(|()| git.wait());
        None
    }
}

/// Hides each text that is under a secret's name, and the login and query of each URL.
pub(super) fn config_without_secrets(config: Config) -> Config {
    fn hide(value: Value, is_under_secret: bool) -> Value {
        match value {
            Value::String(_) if is_under_secret => HIDDEN.into(),
            Value::String(text) => without_query(without_login(&text)).into(),
            Value::Array(items) => items.into_iter().map(|item| hide(item, is_under_secret)).collect(),
            Value::Object(entries) => {
                let hide_entry =
                    |(name, item): (String, _)| (name.clone(), hide(item, is_under_secret || is_secret(&name)));
                Value::Object(entries.into_iter().map(hide_entry).collect())
            }
            other => other,
        }
    }
    config.into_iter().map(|(name, value)| (name.clone(), hide(value, is_secret(&name)))).collect()
}

fn git_commit(directory: &Path) -> Option<String> {
    let mut git = Command::new("git");
    let output = git.args(["rev-parse", "HEAD"]).current_dir(directory).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Only the last words count, so that `--hf-token` is a secret, and `--tokenizer` and `--max-tokens` are not.
fn is_secret(option: &str) -> bool {
    let letters: Vec<char> = option.chars().collect();
    let humps = letters.chunk_by(|one, next| !(one.is_lowercase() && next.is_uppercase())).map(String::from_iter);
    let spaced = humps.collect::<Vec<_>>().join(" ").to_lowercase();
    let words: Vec<_> = spaced.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    match words[..] {
        [.., "api" | "access" | "secret" | "private" | "wandb" | "account" | "storage", "key"] => true,
        [.., last] => SECRETS.contains(&last),
        [] => false,
    }
}

fn without_secrets(command: &[String]) -> Vec<String> {
    let hide = |(index, word): (usize, &String)| {
        let before = index.checked_sub(1).map_or("", |before| &command[before]);
        if before.starts_with('-') && !before.contains('=') && is_secret(before) && !word.starts_with("--") {
            HIDDEN.into()
        } else if word.contains(char::is_whitespace) {
            up_to_first_secret(word)
        } else {
            without_value(without_query(without_login(word)))
        }
    };
    command.iter().enumerate().map(hide).collect()
}

/// Cuts a nested command, as after `sh -c`, at its first secret. Where that secret ends depends on its quoting.
fn up_to_first_secret(text: &str) -> String {
    let words: Vec<_> = text.split_whitespace().map(String::from).collect();
    let hidden = without_secrets(&words);
    let first = words.iter().zip(&hidden).position(|(word, hidden)| word != hidden);
    first.map_or_else(|| text.into(), |first| hidden[..=first].join(" "))
}

/// Hides what follows a secret's name, as in `--env=HF_TOKEN=abc`, in an HTTP header or in JSON.
fn without_value(word: String) -> String {
    let mut names = word.match_indices(['=', ':']).map(|(end, sign)| (&word[..end], sign));
    names.find(|(name, _)| is_secret(name)).map_or(word.clone(), |(name, sign)| format!("{name}{sign}{HIDDEN}"))
}

fn without_login(word: &str) -> String {
    let login = word.split_once("://").and_then(|(scheme, rest)| {
        let host = rest.find('/').unwrap_or(rest.len());
        Some(format!("{scheme}://{HIDDEN}{}", &rest[rest[..host].rfind('@')?..]))
    });
    login.unwrap_or_else(|| word.into())
}

/// A signed URL carries its secret in the query.
fn without_query(word: String) -> String {
    word.split_once('?')
        .filter(|(url, _)| url.contains("://"))
        .map_or(word.clone(), |(url, _)| format!("{url}?{HIDDEN}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_left_out_and_the_rest_stays() {
        let given = "train.py --hf-token abc --API_KEY=abc db.password=abc --data https://me:abc@host/a@b?sig=abc --tokenizer gpt2 --max-tokens=9";
        let kept = "train.py --hf-token *** --API_KEY=*** db.password=*** --data https://***@host/a@b?*** --tokenizer gpt2 --max-tokens=9";
        assert_eq!(without_secrets(&given.split(' ').map(String::from).collect::<Vec<_>>()).join(" "), kept);
    }

    #[test]
    fn secrets_within_a_word_are_left_out() {
        let cases = [
            ("python  train.py --password 'a b c' --lr 1", "python train.py --password ***"),
            ("python  train.py --lr 1", "python  train.py --lr 1"),
            (r#"{"lr": 1, "password": "abc"}"#, r#"{"lr": 1, "password":***"#),
            ("--hfToken=abc", "--hfToken=***"),
            ("Authorization: Bearer abc", "Authorization:***"),
            ("--env=TOKEN=abc", "--env=TOKEN=***"),
            ("https://me:abc@host/a?my_token=abc", "https://***@host/a?***"),
        ];
        for (given, kept) in cases {
            assert_eq!(without_secrets(&[given.into()]), [kept]);
        }
    }
}
