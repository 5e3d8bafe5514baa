//! The names that tracking gives by default.

use std::path::Path;

pub(super) fn name_of(path: &Path) -> Option<String> {
    Some(super::scope::absolute(path).file_name()?.to_string_lossy().replace(char::is_control, "_"))
}

/// The name of a run that is started by `command`: that of its script, or else its module or program.
pub fn run_name_for(command: &[String]) -> String {
    const LAUNCHERS: [&str; 3] = ["torch.distributed.", "accelerate.", "ipykernel"];
    let command = &with_inline_words(command);
    let is_script =
        |word: &&String| !word.starts_with('-') && [".py", ".sh", ".ipynb"].iter().any(|end| word.ends_with(end));
    let is_module =
        |pair: &&[String]| pair[0] == "-m" && !LAUNCHERS.iter().any(|launcher| pair[1].starts_with(launcher));
    let stem = |word: &String| Path::new(word).file_stem().map(|stem| stem.to_string_lossy().into_owned());
    // What follows a module's name are its own arguments.
    let module = command.windows(2).position(|pair| is_module(&pair));
    let script = command[..module.unwrap_or(command.len())].iter().find(is_script).and_then(stem);
    let name =
        script.or_else(|| Some(command[module? + 1].clone())).or_else(|| stem(command.first()?)).unwrap_or_default();
    let name: String = name.replace(|c: char| c.is_control() || "/@:".contains(c), "_").chars().take(200).collect();
    if name.is_empty() { "run".into() } else { name }
}

/// What follows `-c` is a command line of its own, which may hold secrets and must not become a name as a whole.
fn with_inline_words(command: &[String]) -> Vec<String> {
    let is_inline = |before: &String| before.starts_with('-') && !before.starts_with("--") && before.ends_with('c');
    let words = command.iter().enumerate().flat_map(|(index, word)| match command[..index].last() {
        Some(before) if is_inline(before) => word.split_whitespace().map(String::from).collect(),
        _ => vec![word.clone()],
    });
    words.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_named_after_what_the_user_wrote() {
        let cases = [
            ("python -u jobs/train.py --config other.py", "train"),
            ("torchrun --nproc-per-node 2 fine@tune.py", "fine_tune"),
            ("python -m torch.distributed.run train.py", "train"),
            ("python -m my.trainer config.py", "my.trainer"),
            ("/usr/bin/python -c pass", "python"),
            ("", "run"),
        ];
        for (command, name) in cases {
            assert_eq!(run_name_for(&command.split_whitespace().map(String::from).collect::<Vec<_>>()), name);
        }
        assert_eq!(run_name_for(&["sh", "-c", "TOKEN=abc python train.py"].map(String::from)), "train");
    }
}
