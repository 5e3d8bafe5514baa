//! The part of an address after `?`. Names go there and never into the path, since a run may be called `..`.
//!
//! So every page is at the top level, and links are relative, which lets a proxy serve them under any prefix.

use axum::http::Uri;
use tensorkeep::{Error, ErrorKind, Id, Result};

#[derive(Clone, Default)]
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(uri: &Uri) -> Self {
        let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        Self(pairs.into_owned().filter(|(_, value)| !value.is_empty()).collect())
    }

    pub fn all<'a>(&'a self, name: &'static str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn get(&self, name: &'static str) -> Option<&str> {
        self.all(name).next()
    }

    pub fn need(&self, name: &'static str) -> Result<&str> {
        self.get(name).ok_or_else(|| {
            Error::new(ErrorKind::Invalid, format!("this address lacks its {name}"))
                .hint("check that the whole link was copied")
        })
    }

    pub fn without(&self, name: &str) -> Self {
        Self(self.0.iter().filter(|(key, _)| key != name).cloned().collect())
    }

    pub fn only(&self, names: &[&str]) -> Self {
        Self(self.0.iter().filter(|(key, _)| names.contains(&key.as_str())).cloned().collect())
    }

    /// Empty text removes it.
    pub fn set(&self, name: &str, value: &str) -> Self {
        let mut changed = self.without(name);
        changed.0.extend((!value.is_empty()).then(|| (name.into(), value.into())));
        changed
    }

    /// A link to the same page with one thing changed, and so to the start of its list.
    pub fn with(&self, name: &str, value: &str) -> String {
        self.without("page").set(name, value).here()
    }

    /// A link to the same page that adds `value` to those of `name`, or takes it away if it is there.
    pub fn toggling(&self, name: &str, value: &str) -> String {
        let (mut changed, pair) = (self.clone(), (name.to_owned(), value.to_owned()));
        changed.0.retain(|other| *other != pair);
        changed.0.extend((changed.0.len() == self.0.len()).then_some(pair));
        changed.here()
    }

    /// A link to the same page.
    pub fn here(&self) -> String {
        // An empty link would keep the present query.
        if self.0.is_empty() { "?".into() } else { self.spelled() }
    }

    /// With its `?`, unless it is empty.
    pub fn spelled(&self) -> String {
        let pairs = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.0).finish();
        if pairs.is_empty() { pairs } else { format!("?{pairs}") }
    }
}

pub fn link(path: &str, pairs: &[(&str, &str)]) -> String {
    path.to_owned() + &Query(pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()).spelled()
}

pub fn to_run(name: &str) -> String {
    link("run", &[("name", name)])
}

pub fn to_checkpoint(id: Id) -> String {
    format!("checkpoint?ref={id}")
}

pub fn to_lineage(id: Id) -> String {
    format!("lineage?ref={id}")
}

pub fn to_lineage_of_run(name: &str) -> String {
    link("lineage", &[("run", name)])
}

pub fn to_comparison(a: Id, b: Id) -> String {
    format!("compare?a={a}&b={b}")
}

/// The model of a version such as `chat:3`.
pub fn to_model(version: &str) -> String {
    link("models", &[("model", version.split_once(':').map_or(version, |(model, _)| model))])
}
