//! Which address leads where. Only GET is routed, and no handler calls anything that writes.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::Uri;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{MethodRouter, get};
use tensorkeep::{Diff, Error, ErrorKind, Id, Result, Status, Store, catch_panic, display};

use crate::frame::{self, Page};
use crate::guard::{self, Guard};
use crate::query::{self, Query};
use crate::slow::{Slow, lock};
use crate::{assets, download, pages, points};

/// The points of all runs are listed again after so many times as long as that took.
const REST_AFTER_LISTING: u32 = 20;

/// What all requests share.
pub struct App {
    pub store: Store,
    pub comparisons: Slow<(Id, Id), Diff>,
    pub space: Slow<(), pages::storage::Space>,
    /// The runs that had no end at a revision. Their points are listed each time.
    unfinished: Mutex<(Option<Id>, Vec<String>)>,
    /// The revision of the points of all runs, and until when it may be used.
    all_points: Mutex<Option<(u64, Instant)>>,
    guard: Guard,
}

pub fn router(store: Store, guard: Guard) -> Router {
    let app = Arc::new(App {
        store,
        guard,
        comparisons: Slow::default(),
        space: Slow::default(),
        unfinished: Mutex::default(),
        all_points: Mutex::default(),
    });
    let routes = Router::new()
        .route("/", page(pages::runs::page))
        .route("/run", page(pages::run::page))
        .route("/curves", page(pages::curves::page))
        .route("/checkpoint", page(pages::checkpoint::page))
        .route("/compare", page(pages::compare::page))
        .route("/lineage", page(pages::lineage::page))
        .route("/models", page(pages::models::page))
        .route("/storage", page(pages::storage::page))
        .route("/points", blocking(Arc::new(points::serve)))
        .route("/find", blocking(Arc::new(find)))
        .route("/revision", blocking(Arc::new(|app, _| Ok(revision(app)?.into_response()))))
        .route("/download", get(download::serve))
        .route("/assets/{*name}", get(assets::serve))
        .fallback(page(|_, _| Err(Error::new(ErrorKind::NotFound, "there is no such page"))))
        .layer(middleware::from_fn_with_state(app.clone(), guarded))
        .with_state(app);
    // The layers of a router run after it has routed, so this one needs a router of its own.
    Router::new().fallback_service(routes).layer(middleware::map_request(without_prefix))
}

/// Some proxies take their prefix off the path, and some leave it on.
async fn without_prefix(mut request: Request) -> Request {
    let (directory, name) = request.uri().path().rsplit_once('/').unwrap_or_default();
    let directory = if directory.ends_with("/assets/vendor") {
        "/assets/vendor"
    } else if directory.ends_with("/assets") && !name.is_empty() {
        "/assets"
    } else {
        ""
    };
    if let Ok(uri) = format!("{directory}/{name}?{}", request.uri().query().unwrap_or_default()).parse() {
        *request.uri_mut() = uri;
    }
    request
}

async fn guarded(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let mut response = match app.guard.intercept(&request) {
        Some(response) => response,
        None => next.run(request).await,
    };
    guard::restrict(response.headers_mut());
    response
}

fn page(make: fn(&App, &Query) -> Result<Page>) -> MethodRouter<Arc<App>> {
    blocking(Arc::new(move |app, query| {
        // Taken first, so that a change while the page is made is not missed.
        let revision = revision(app)?;
        Ok(make(app, query).unwrap_or_else(|error| Page::of_error(&error)).respond(&app.store, Some(&revision)))
    }))
}

type Answer = Arc<dyn Fn(&App, &Query) -> Result<Response> + Send + Sync>;

/// The engine blocks, so it is called on a thread of its own.
fn blocking(answer: Answer) -> MethodRouter<Arc<App>> {
    get(|State(app): State<Arc<App>>, uri: Uri| async move {
        let shared = app.clone();
        let answered = tokio::task::spawn_blocking(move || catch_panic(|| answer(&shared, &Query::of(&uri)))).await;
        let answered = answered.unwrap_or_else(|cause| Err(Error::internal(cause)));
        answered.unwrap_or_else(|error| frame::failure(&app.store, &error))
    })
}

fn revision(app: &App) -> Result<String> {
    // Neither a run that dies nor one that logs a point changes a record.
    let (revision, alive) = (app.store.revision()?, app.store.count_alive()?);
    let mut known = lock(&app.unfinished).clone();
    if known.0 != revision {
        let runs = app.store.overview()?.into_iter().filter(|run| run.status == Status::Running);
        known = (revision, runs.map(|run| run.name).collect());
        *lock(&app.unfinished) = known.clone();
    }
    let history = app.store.history_revision(&known.1)?;
    Ok(format!("{}-{alive}-{history:x}-{:x}", display::optional(revision), revision_of_all_points(app)?))
}

/// A finished run gains points too, by an import, a copy or a late call.
fn revision_of_all_points(app: &App) -> Result<u64> {
    let (known, started) = (*lock(&app.all_points), Instant::now());
    if let Some((revision, _)) = known.filter(|(_, until)| started < *until) {
        return Ok(revision);
    }
    let runs = Vec::from_iter(app.store.overview()?.into_iter().map(|run| run.name));
    let revision = app.store.history_revision(&runs)?;
    *lock(&app.all_points) = Some((revision, Instant::now() + started.elapsed() * REST_AFTER_LISTING));
    Ok(revision)
}

/// Leads to the run, checkpoint or model that was typed, or else to a search of the runs.
fn find(app: &App, query: &Query) -> Result<Response> {
    let (store, typed) = (&app.store, query.get("q").unwrap_or_default().trim());
    let found = (store.overview_of(typed).map(|run| query::to_run(&run.name)))
        .or_else(|_| store.versions(Some(typed), true).map(|_| query::to_model(typed)))
        .or_else(|_| store.get(typed).map(|checkpoint| query::to_checkpoint(checkpoint.id)));
    match found {
        Err(error) if typed.contains(['@', '/', ':']) => Err(error),
        found => Ok(Redirect::to(&found.unwrap_or_else(|_| query::link("./", &[("q", typed)]))).into_response()),
    }
}
