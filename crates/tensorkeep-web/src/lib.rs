//! Serves a store as a read-only web page. `docs/reference/ui.md` describes its use.
//!
//! Pages are made whole on the server, by templates that escape what they are given. Scripts draw the plots and the
//! graph, and merge in a newer page when the store or the address changes.

mod assets;
mod download;
mod frame;
mod guard;
mod pages;
mod parts;
mod points;
mod query;
mod routes;
mod search;
mod server;
mod slow;

pub use server::{Options, Server};
