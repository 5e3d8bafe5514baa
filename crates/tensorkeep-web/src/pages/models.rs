//! The registry: models, their versions and the aliases of those.

use maud::{Markup, html};
use tensorkeep::{ModelVersion, Result, VersionStatus, display};

use crate::frame::Page;
use crate::parts;
use crate::query::{self, Query};
use crate::routes::App;

pub fn page(app: &App, query: &Query) -> Result<Page> {
    let model = query.get("model");
    let mut versions = app.store.versions(model, query.get("show") == Some("all"))?;
    versions.sort_by(|a, b| display::natural_order(&a.model, &b.model));
    let (shown, pager) = parts::paged(query, &versions);
    let advice = "A version gives a checkpoint a lasting name, such as `chat:3` or `chat:prod`, and keeps it for good.";
    let body = html! {
        .heading {
            h1 { "Models" }
            @if let Some(model) = model { a.tag href=(query.with("model", "")) title="Show all models" { (model) " ×" } }
            .actions { (parts::tabs(query, "show", &[("", "current".into()), ("all", "with archived".into())])) }
        }
        @if versions.is_empty() { (parts::empty("No versions", advice, "tensorkeep model register gpt2@best chat")) }
        @for versions in shown.chunk_by(|one, next| one.model == next.model) { (table(versions)) }
        (pager)
    };
    Ok(Page::new("Models", model.unwrap_or("Models"), body))
}

/// The versions of one model, newest first.
fn table(versions: &[ModelVersion]) -> Markup {
    let model = &versions[0].model;
    html! {
        section id={ "model-" (parts::encoded(model)) } {
            .toolbar { h2 { a.plain href=(query::to_model(model)) { (model) } } }
            .card.scrolls { table.versions {
                thead { tr {
                    th.stays { "Version" } th { "Status" } th { "Checkpoint" } th { "Metrics" }
                    th.number { "Size" } th.number { "Registered" } th { span.unseen { "Links" } }
                } }
                tbody { @for (position, version) in versions.iter().enumerate() { (row(version, versions.get(position + 1))) } }
            } }
        }
    }
}

fn row(version: &ModelVersion, before: Option<&ModelVersion>) -> Markup {
    let checkpoint = &version.checkpoint;
    html! {
        tr.gone[version.status == VersionStatus::Archived] id={ "version-" (parts::encoded(&version.label())) } {
            td.stays.wraps {
                a.row href=(query::to_checkpoint(checkpoint.id)) { (version.label()) }
                @for alias in &version.aliases { span.badge.version { (alias) } }
            }
            td { span.status.(version.status.to_string()) { (version.status) } }
            td.wraps { (parts::checkpoint_link(checkpoint)) (parts::marks(checkpoint, None)) }
            td.wraps { @for (metric, value) in checkpoint.metrics.iter().take(3) {
                span.metric { (display::rounded(*value)) " " span.muted { (metric) } } " "
            } }
            td.number { (display::size(checkpoint.size)) }
            td.number.muted { (parts::time(version.created)) }
            td.number.links {
                @if let Some(before) = before.filter(|before| before.checkpoint.held && checkpoint.held) {
                    a href=(query::to_comparison(before.checkpoint.id, checkpoint.id)) { "Compare with " (before.version) }
                }
                a href=(query::to_lineage(checkpoint.id)) { "Lineage" }
            }
        }
    }
}
