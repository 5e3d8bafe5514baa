//! What is around every page.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};
use tensorkeep::{Error, ErrorKind, Store, display};

use crate::assets;
use crate::parts::explanation;

const SECTIONS: [(&str, &str); 6] = [
    ("Runs", "./"),
    ("Curves", "curves"),
    ("Models", "models"),
    ("Lineage", "lineage"),
    ("Compare", "compare"),
    ("Storage", "storage"),
];

/// When the script fetches a page again.
#[derive(Clone, Copy, PartialEq)]
pub enum Follow {
    Never,
    /// Whenever a record changes, or a run logs points.
    Store,
    /// At once, since slow work is under way.
    Work,
}

pub struct Page {
    title: String,
    /// One of the names in the top bar.
    section: &'static str,
    status: StatusCode,
    follow: Follow,
    /// Whether it takes the whole width of the window.
    is_wide: bool,
    scripts: &'static [&'static str],
    /// Stays as it is when the body is fetched again.
    head: Markup,
    body: Markup,
}

impl Page {
    pub fn new(section: &'static str, title: impl Into<String>, body: Markup) -> Self {
        let (status, follow) = (StatusCode::OK, Follow::Store);
        Self { title: title.into(), section, status, follow, is_wide: false, scripts: &[], head: html! {}, body }
    }

    pub fn headed(self, head: Markup) -> Self {
        Self { head, ..self }
    }

    pub fn following(self, follow: Follow) -> Self {
        Self { follow, ..self }
    }

    pub fn wide(self) -> Self {
        Self { is_wide: true, ..self }
    }

    pub fn with_scripts(self, scripts: &'static [&'static str]) -> Self {
        Self { scripts, ..self }
    }

    pub fn working(section: &'static str, doing: &str, done: f64) -> Self {
        let body = html! {
            .empty role="status" {
                h2 { (doing) }
                progress value=[(done > 0.0).then_some(done)] aria-label=(doing) {}
                noscript { p { "Reload the page to see how far it is." } }
            }
        };
        Self::new(section, section, body).following(Follow::Work)
    }

    pub fn of_error(error: &Error) -> Self {
        let (status, title) = status_of(error);
        let body = html! {
            .empty role="alert" {
                h2 { (title) }
                (explanation(error))
                a.button href="./" { "All runs" }
            }
        };
        Self { status, ..Self::new("", title, body).following(Follow::Never) }
    }

    pub fn respond(self, store: &Store, revision: Option<&str>) -> Response {
        let location = store.location().to_string_lossy().into_owned();
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · tensorkeep" }
                    link rel="icon" href=(assets::url("icon.svg"));
                    @for style in ["vendor/uplot.css", "base.css", "pictures.css", "plots.css"] {
                        link rel="stylesheet" href=(assets::url(style));
                    }
                    script src=(assets::url("theme.js")) {}
                    @for script in ["vendor/idiomorph.js", "live.js"].iter().chain(self.scripts).chain(&["page.js"]) {
                        script defer src=(assets::url(script)) {}
                    }
                }
                body {
                    a.skip href="#main" { "Skip to the content" }
                    (top_bar(self.section, &location))
                    main.wide[self.is_wide] id="main" {
                        (self.head)
                        div id="live"
                            data-revision=[revision.filter(|_| self.follow == Follow::Store)]
                            data-working[self.follow == Follow::Work] { (self.body) }
                    }
                }
            }
        };
        // The templates keep text from becoming markup. This keeps it from hiding or reordering what is around it.
        let lines: Vec<_> = page.0.split('\n').map(display::escape).collect();
        (self.status, [(header::CONTENT_TYPE, "text/html; charset=utf-8")], lines.join("\n")).into_response()
    }
}

/// With a title.
pub fn status_of(error: &Error) -> (StatusCode, &'static str) {
    match error.kind() {
        ErrorKind::NotFound => (StatusCode::NOT_FOUND, "Not found"),
        ErrorKind::Invalid | ErrorKind::Conflict => (StatusCode::BAD_REQUEST, "That does not work"),
        ErrorKind::Unsupported => (StatusCode::UNPROCESSABLE_ENTITY, "Not supported"),
        ErrorKind::Damaged => (StatusCode::INTERNAL_SERVER_ERROR, "Damaged"),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "Something failed"),
    }
}

pub fn failure(store: &Store, error: &Error) -> Response {
    Page::of_error(error).respond(store, None)
}

fn top_bar(current: &str, location: &str) -> Markup {
    html! {
        header.top {
            a.brand href="./" { img src=(assets::url("icon.svg")) alt="" width="20" height="20"; "tensorkeep" }
            span.store title=(location) { (location.rsplit('/').find(|part| !part.is_empty()).unwrap_or(location)) }
            nav aria-label="Sections" {
                @for (name, path) in SECTIONS { a href=(path) aria-current=[(name == current).then_some("page")] { (name) } }
            }
            .notices role="status" {
                span.badge.bad id="offline" hidden { "not connected" }
                span.badge.warm id="paused" hidden { "not updated where text is selected" }
            }
            form action="find" role="search" {
                input type="search" name="q" placeholder="Go to a run, model or ref" aria-label="Go to a run, model or ref"
                    autocomplete="off" required;
            }
            button.quiet id="theme" type="button" title="Light or dark" aria-label="Switch between light and dark" {
                svg viewBox="0 0 16 16" width="16" height="16" aria-hidden="true" {
                    circle cx="8" cy="8" r="6.25" fill="none" stroke="currentColor" stroke-width="1.5" {}
                    path d="M8 2a6 6 0 0 1 0 12z" fill="currentColor" {}
                }
            }
        }
    }
}
