//! Pruning a tree to the paths that match globs.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::value::{Tagged, Value, join};
use crate::util::error::{Error, Result};
use crate::util::headroom;

impl Value {
    /// The tree pruned to the paths that match one of `globs`; `*` also matches `/`.
    ///
    /// A match includes everything below it. In a list or tuple, `None` replaces an item that was left out.
    /// A glob that matches nothing is an error.
    pub fn select(&self, globs: &[String]) -> Result<Value> {
        let mut selection = Selection::new(globs)?;
        // A match is copied, and so are the matches below it.
        headroom::check(2 * self.footprint())?;
        let pruned = selection.prune(self, None);
        let Some(unused) = selection.used.iter().position(|used| !used) else {
            return Ok(pruned.unwrap_or(Value::Dict(Vec::new())));
        };
        let mut examples = Vec::new();
        self.for_each_leaf(&mut |path, _| {
            if examples.len() < 3 {
                examples.push(format!("{path:?}"));
            }
        });
        Err(Error::not_found(format!("no key matches {:?}", globs[unused]))
            .hint(format!("keys are globs over paths such as {}", examples.join(", "))))
    }
}

struct Selection<'a> {
    globs: &'a [String],
    set: GlobSet,
    used: Vec<bool>,
}

impl<'a> Selection<'a> {
    fn new(globs: &'a [String]) -> Result<Self> {
        let mut set = GlobSetBuilder::new();
        let invalid =
            |cause| Error::invalid(format!("cannot use these keys: {cause}")).hint("escape *, ?, [ and { with \\");
        for glob in globs {
            set.add(GlobBuilder::new(glob).backslash_escape(true).allow_unclosed_class(true).build().map_err(invalid)?);
        }
        Ok(Self { globs, set: set.build().map_err(invalid)?, used: vec![false; globs.len()] })
    }

    /// A path also matches itself, so that one copied from `show` works whatever characters it holds.
    fn matches(&mut self, path: &str) -> bool {
        let mut matching = self.set.matches(path);
        matching.extend((0..self.globs.len()).filter(|&i| self.globs[i] == path));
        matching.iter().for_each(|&i| self.used[i] = true);
        !matching.is_empty()
    }

    fn prune(&mut self, value: &Value, path: Option<&str>) -> Option<Value> {
        // The children of a match are searched too, since another glob may match only there.
        let whole = path.is_some_and(|path| self.matches(path));
        let part = self.prune_children(value, path);
        if whole { Some(value.clone()) } else { part }
    }

    fn prune_children(&mut self, value: &Value, path: Option<&str>) -> Option<Value> {
        match value {
            Value::Dict(entries) => {
                let prune = |(key, child): &(Value, Value)| {
                    Some((key.clone(), self.prune(child, Some(&join(path, &key.path_step())))?))
                };
                let kept: Vec<_> = entries.iter().filter_map(prune).collect();
                (!kept.is_empty()).then_some(Value::Dict(kept))
            }
            Value::List(items) => self.prune_items(items, path).map(Value::List),
            Value::Tuple(items) => self.prune_items(items, path).map(Value::Tuple),
            Value::Tagged(tagged) => {
                let value = self.prune_children(&tagged.value, path)?;
                Some(match tagged.tag.as_str() {
                    // A pruned value no longer equals the other references to it, so it loses the tag.
                    "shared" => value,
                    tag => Value::Tagged(Box::new(Tagged { tag: tag.into(), value, attrs: tagged.attrs.clone() })),
                })
            }
            _ => None,
        }
    }

    fn prune_items(&mut self, items: &[Value], path: Option<&str>) -> Option<Vec<Value>> {
        let kept: Vec<_> =
            items.iter().enumerate().map(|(i, item)| self.prune(item, Some(&join(path, &i.to_string())))).collect();
        kept.iter().any(Option::is_some).then(|| kept.into_iter().map(Option::unwrap_or_default).collect())
    }
}
