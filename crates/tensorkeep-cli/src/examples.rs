//! The examples in each command's `--help`.

/// Each shows in the help of every command that it begins with.
const EXAMPLES: &[&str] = &[
    "ls",
    "ls gpt2 --dropped",
    "ls --where 'lr<1e-3' --sort val_loss --column optimizer",
    "history gpt2 > curves.csv",
    "history sweep-1 sweep-2 --name val_loss",
    "show gpt2@best",
    "show ./model.safetensors",
    "diff gpt2@1000 gpt2@2000",
    "lineage ./final.pt",
    "lineage chat:prod --dot",
    "du --store checkpoints",
    "watch gpt2 --timeout 2h",
    "ui --port 8000",
    "import hf://distilbert/distilgpt2 --run base",
    "import ./old-checkpoints --run gpt2",
    "import ./runs/Dec29_10-15 --run gpt2",
    "export gpt2@best weights.safetensors --key model",
    "export chat:prod served --weights-only --overwrite",
    "path chat:prod",
    "path --clear",
    "push gpt2@best s3://models/store",
    "pull chat:prod s3://models/store",
    "model register gpt2@best chat",
    "model alias chat:3 prod",
    "model publish chat:3",
    "model archive chat:2",
    "model unarchive chat:2",
    "model ls chat",
    "model ls --tag english --metric 'accuracy>0.9' --status published",
    "annotate gpt2@1200 --tag baseline --metric bleu=31.2 --note 'before the new data'",
    "annotate --run gpt2 --tag baseline",
    "pin gpt2@1200",
    "rewind gpt2@1200",
    "prune gpt2 --last 2 --best 1 --by val_loss --mode min --dry-run",
    "rm --run failed-sweep",
    "rm gpt2@100 gpt2@200 --dry-run",
    "gc --dry-run",
    "compact --store checkpoints",
    "verify --store s3://models/store",
    "repair --from s3://models/store --dry-run",
    "doctor --store gs://models/store",
    "run --name finetune -- python train.py --epochs 3",
    "run --name sft --resume --mirror s3://runs/store -- python train.py",
    "drill -- python train.py",
    "drill --at 20 --steps 5 -- torchrun --nproc-per-node 2 train.py",
    "completions bash",
];

/// `words` lead from the program's name to `command`.
pub fn add_to(command: clap::Command, words: &str) -> clap::Command {
    command.mut_subcommands(|command| {
        let words = format!("{words}{} ", command.get_name());
        let own = EXAMPLES.iter().filter(|example| format!("{example} ").starts_with(&words));
        let lines: String = own.map(|example| format!("\n  tensorkeep {example}")).collect();
        let rest = command.get_after_help().map(|rest| format!("\n\n{rest}")).unwrap_or_default();
        add_to(command.after_help(format!("Examples:{lines}{rest}")), &words)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_example_parses() {
        for example in EXAMPLES {
            let words = shlex::split(&format!("tensorkeep {example}")).unwrap();
            assert!(crate::args::command().try_get_matches_from(words).is_ok(), "{example}");
        }
    }

    #[test]
    fn every_command_has_one() {
        let top = crate::args::command();
        for command in top.get_subcommands().flat_map(|command| command.get_subcommands().chain([command])) {
            assert!(command.get_after_help().unwrap().to_string().starts_with("Examples:\n  tensorkeep"), "{command}");
        }
    }
}
