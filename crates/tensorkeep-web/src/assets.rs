//! The styles and scripts, which are part of the program.

use std::sync::LazyLock;

use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};

const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! assets {
    ($($name:literal: $kind:expr,)*) => { &[$(($name, $kind, include_str!(concat!("../assets/", $name)))),*] };
}

const ASSETS: &[(&str, &str, &str)] = assets![
    "base.css": CSS,
    "pictures.css": CSS,
    "plots.css": CSS,
    "theme.js": SCRIPT,
    "live.js": SCRIPT,
    "page.js": SCRIPT,
    "axes.js": SCRIPT,
    "paint.js": SCRIPT,
    "points.js": SCRIPT,
    "words.js": SCRIPT,
    "plot.js": SCRIPT,
    "graph.js": SCRIPT,
    "icon.svg": "image/svg+xml",
    "vendor/uplot.css": CSS,
    "vendor/uplot.js": SCRIPT,
    "vendor/uplot.LICENSE": "text/plain",
    "vendor/idiomorph.js": SCRIPT,
    "vendor/idiomorph.LICENSE": "text/plain",
    "vendor/dagre.js": SCRIPT,
    "vendor/dagre.LICENSE": "text/plain",
];

/// Part of every asset's address, so that a browser may keep them for good.
static VERSION: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = blake3::Hasher::new();
    ASSETS.iter().for_each(|(.., text)| _ = hasher.update(text.as_bytes()));
    hasher.finalize().to_hex()[..12].into()
});

pub fn url(name: &str) -> String {
    format!("assets/{name}?v={}", *VERSION)
}

pub async fn serve(uri: Uri) -> Response {
    match ASSETS.iter().find(|(name, ..)| uri.path().strip_prefix("/assets/") == Some(name)) {
        Some(&(_, kind, text)) => {
            ([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "max-age=31536000")], text).into_response()
        }
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
