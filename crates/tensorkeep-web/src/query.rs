//! The part of an address after `?`. Names go there and never into the path, since a run may be called `..`.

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

    /// A link to the same page with one thing changed, and so to the start of its list. Empty text removes it.
    pub fn with(&self, name: &str, value: &str) -> String {
        let mut changed = self.without(name).without("page");
        changed.0.extend((!value.is_empty()).then(|| (name.into(), value.into())));
        // An empty link would keep the present query.
        if changed.0.is_empty() { "?".into() } else { changed.spelled() }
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
    link("/run", &[("name", name)])
}

pub fn to_checkpoint(id: Id) -> String {
    format!("/checkpoint?ref={id}")
}

pub fn to_lineage(id: Id) -> String {
    format!("/lineage?ref={id}")
}

pub fn to_comparison(a: Id, b: Id) -> String {
    format!("/compare?a={a}&b={b}")
}

/// The model of a version such as `chat:3`.
pub fn to_model(version: &str) -> String {
    link("/models", &[("model", version.split_once(':').map_or(version, |(model, _)| model))])
}
