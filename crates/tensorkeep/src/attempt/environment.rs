//! Describes where and how a process was started.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::record::Environment;

const SECRETS: [&str; 7] = ["token", "secret", "password", "passwd", "apikey", "credentials", "auth"];
const HIDDEN: &str = "***";

impl Environment {
    /// This machine, and the git commit that `directory` is at. What looks like a secret in `command` is left out.
    pub fn describe(command: &[String], directory: &Path, mut versions: BTreeMap<String, String>) -> Self {
        versions.insert("tensorkeep".into(), env!("CARGO_PKG_VERSION").into());
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self { command: without_secrets(command), host, git_commit: git_commit(directory), versions }
    }
}

fn git_commit(directory: &Path) -> Option<String> {
    let mut git = Command::new("git");
    let output = git.args(["rev-parse", "HEAD"]).current_dir(directory).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Judged by its last words, so that `--hf-token` is a secret, and `--tokenizer` and `--max-tokens` are not.
fn is_secret(option: &str) -> bool {
    let option = option.to_lowercase();
    let words: Vec<_> = option.split(['-', '_', '.']).collect();
    match words[..] {
        [.., "api" | "access" | "secret" | "private" | "wandb", "key"] => true,
        [.., last] => SECRETS.contains(&last),
        [] => false,
    }
}

fn without_secrets(command: &[String]) -> Vec<String> {
    let hide = |(index, word): (usize, &String)| {
        let before = index.checked_sub(1).map_or("", |before| &command[before]);
        match word.split_once('=') {
            _ if before.starts_with('-') && !before.contains('=') && is_secret(before) && !word.starts_with("--") => {
                HIDDEN.into()
            }
            Some((option, _)) if is_secret(option) => format!("{option}={HIDDEN}"),
            _ => without_query(without_login(word)),
        }
    };
    command.iter().enumerate().map(hide).collect()
}

fn without_login(word: &str) -> String {
    let login = word.split_once("://").and_then(|(scheme, rest)| {
        let host = rest.find('/').unwrap_or(rest.len());
        Some(format!("{scheme}://{HIDDEN}{}", &rest[rest[..host].rfind('@')?..]))
    });
    login.unwrap_or_else(|| word.into())
}

/// Signed links carry their secret there.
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
}
