//! One checkpoint.

use maud::{Markup, html};
use tensorkeep::{Checkpoint, ErrorKind, Files, Reader, Result, RetentionStatus, SourceName, Store, display};

use super::tensors;
use crate::download;
use crate::frame::{Follow, Page};
use crate::parts::{self, count, figure, number, python_text};
use crate::query::{self, Query};
use crate::routes::App;

/// How many parts of a state get a download of their own, and how many parents and labels are listed.
const LISTED: usize = 8;

pub fn page(app: &App, query: &Query) -> Result<Page> {
    let store = &app.store;
    let checkpoint = &store.get(query.need("ref")?)?;
    let opened = store.open_source(SourceName::Ref(checkpoint.id.to_string()))?;
    let (standings, reader) = (store.standings(&checkpoint.run)?, opened.reader());
    let (standing, files) = (standings.get(&checkpoint.id), opened.files());
    let name = parts::name_of(checkpoint);
    let body = html! {
        nav.crumbs aria-label="Where this is" { a href="./" { "Runs" } a href=(query::to_run(&checkpoint.run)) { (checkpoint.run) } }
        .heading {
            h1 { (name) }
            span { (parts::badges(checkpoint, standing)) }
            .actions {
                @if checkpoint.held { a.button href={ "compare?b=" (checkpoint.id) } { "Compare with…" } }
                a.button href=(query::to_lineage(checkpoint.id)) { "Lineage" }
            }
        }
        dl.figures {
            @if let Some(step) = checkpoint.step { (figure("Step", number(step), parts::time(checkpoint.created))) }
            @else { (figure("Saved", parts::time(checkpoint.created), "")) }
            @for (metric, value) in checkpoint.metrics.iter().take(3) { (figure(metric, display::rounded(*value), "")) }
            (figure("Logical size", display::size(checkpoint.size), format!("added {} to the store", display::size(checkpoint.added))))
        }
        .split {
            div {
                @if !checkpoint.held {
                    (parts::empty("Only a record", display::absence(checkpoint), ""))
                } @else {
                    @if checkpoint.damaged { .problem { p {
                        (parts::sentence("The last check found damage in it. `tensorkeep verify` says where."))
                    } } }
                    @if reader.is_ok() || files.is_some() { (taking(store, checkpoint, reader.as_ref().ok(), files)) }
                    @if let Some(files) = files { (file_list(query, checkpoint, files)) }
                    @match &reader {
                        Ok(reader) => (tensors::section(query, checkpoint, reader.state())),
                        // Files need not be in a tensor format.
                        Err(error) if files.is_some() && *error.kind() == ErrorKind::Unsupported => {}
                        Err(error) => .problem role="alert" { (parts::explanation(error)) },
                    }
                }
            }
            aside { (record(store, checkpoint, standing)) }
        }
    };
    Ok(Page::new("Runs", name, body).following(Follow::Never))
}

/// The ways to get it out.
fn taking(store: &Store, checkpoint: &Checkpoint, reader: Option<&Reader>, files: Option<&Files>) -> Markup {
    let id = checkpoint.id.to_string();
    let opening = format!("tensorkeep.Store({})", python_text(store.location()));
    let single = files.and_then(Files::single);
    let line = match reader {
        Some(_) => format!("state = {opening}.load(\"{id}\")"),
        None => {
            let dest =
                single.map_or_else(|| download::stem(checkpoint, None), |entry| download::base_name(entry).into());
            format!("path = {opening}.export(\"{id}\", {})", python_text(format!("./{dest}")))
        }
    };
    let button = |label: &str, pairs: &[(&str, &str)], is_main: bool| {
        html! { a.button.primary[is_main] href=(query::link("download", &[&[("ref", &*id)], pairs].concat())) { (label) } }
    };
    let tree = reader.map(|reader| &reader.state().tree).filter(|tree| !tree.tensors().is_empty());
    let mut branches = tree.map(|tree| tree.children()).unwrap_or_default();
    let has_several = branches.len() > 1;
    branches.retain(|(key, part)| {
        has_several && !key.is_empty() && !part.children().is_empty() && !part.tensors().is_empty()
    });
    html! {
        section.card.padded {
            h2 { "Load it" }
            (parts::code_block(&line))
            .buttons {
                @if let Some(entry) = single { (button("Download the file", &[("file", &entry.path)], true)) }
                @else if files.is_some() { (button("Download the files as .tar", &[("as", "tar")], true)) }
                @if tree.is_some() { (button("Download as .safetensors", &[], files.is_none())) }
                @for (key, _) in branches.iter().take(LISTED) {
                    (button(&format!("only {}", display::brief(key)), &[("key", key)], false))
                }
            }
        }
    }
}

fn file_list(query: &Query, checkpoint: &Checkpoint, files: &Files) -> Markup {
    let (entries, pager) = parts::paged(query, files.entries());
    html! {
        section {
            .toolbar { h2 { "Files" } span.muted { (count(files.entries().len(), "file")) } }
            .card.scrolls { table { tbody { @for entry in entries {
                @let link = query::link("download", &[("ref", &checkpoint.id.to_string()), ("file", &entry.path)]);
                tr { td.wraps { a.row href=(link) { code { (entry.path) } } } td.number { (display::size(entry.size)) } }
            } } } }
            (pager)
        }
    }
}

fn record(store: &Store, checkpoint: &Checkpoint, standing: Option<&RetentionStatus>) -> Markup {
    let optional = [("name", &checkpoint.name), ("framework", &checkpoint.framework), ("path", &checkpoint.path)];
    html! {
        @if checkpoint.held { section.card.padded { h2 { "Why it is kept" } p { (display::kept(checkpoint, standing)) } } }
        @if let Some(note) = &checkpoint.note { section.card.padded { h2 { "Note" } p.message { (note) } } }
        section.card.padded {
            h2 { "Record" }
            dl.fields {
                dt { "id" } dd { code { (checkpoint.id) } }
                dt { "saved" } dd { (display::exact_time(checkpoint.created)) }
                @for (field, value) in optional { @if let Some(value) = value { dt { (field) } dd { (value) } } }
                @if !checkpoint.parents.is_empty() {
                    dt { "made from" }
                    dd {
                        @for id in checkpoint.parents.iter().take(LISTED) { div {
                            @if let Ok(parent) = store.get(&id.to_string()) { (parts::checkpoint_link(&parent)) }
                            @else { code { (id.short()) } " (not in this store)" }
                        } }
                        @if checkpoint.parents.len() > LISTED { "and " (checkpoint.parents.len() - LISTED) " more" }
                    }
                }
                @if !checkpoint.tags.is_empty() { dt { "tags" } dd { @for tag in &checkpoint.tags { span.tag { (tag) } } } }
                @for (metric, value) in &checkpoint.metrics { dt { (metric) } dd { (format!("{value:?}")) } }
            }
        }
        @if !checkpoint.config.is_empty() { section.card.padded { h2 { "Config" } (parts::settings(&checkpoint.config)) } }
        @if !checkpoint.labels.is_empty() {
            section.card.padded {
                h2 { "Labels" }
                dl.fields.scrolls { @for (label, value) in checkpoint.labels.iter() { dt { (label) } dd { (value) } } }
            }
        }
    }
}
