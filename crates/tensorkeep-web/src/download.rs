//! Streams a checkpoint as safetensors, as one of its files, or as a tar archive of them all.

use std::io::{self, BufReader, Read, Write};
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::response::Builder;
use axum::http::{Uri, header};
use axum::response::Response;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tensorkeep::{Checkpoint, Error, ErrorKind, FileEntry, OpenedSource, Result, SourceName, catch_panic, display};
use tokio::sync::{mpsc, oneshot};

use crate::frame;
use crate::query::Query;
use crate::routes::App;

/// Bytes are passed on in pieces of this size, of which a few may wait for a slow client.
const PIECE: usize = 256 << 10;
const WAITING_PIECES: usize = 8;

/// Enough chunks to read in parallel.
const READ_AHEAD: usize = 16 << 20;

const LONGEST_STEM: usize = 120;

/// A failure before the first piece is a page. A later one breaks the connection, so no client takes a part for whole.
pub async fn serve(State(app): State<Arc<App>>, uri: Uri) -> Response {
    let ((begin, begun), (pieces, mut arriving)) = (oneshot::channel(), mpsc::channel(WAITING_PIECES));
    let shared = app.clone();
    tokio::task::spawn_blocking(move || {
        let mut pipe = Pipe { head: Builder::new(), begin: Some(begin), pieces, piece: Vec::new() };
        let sent = catch_panic(|| send(&shared, &Query::of(&uri), &mut pipe));
        pipe.end(sent);
    });
    let body = Body::from_stream(futures_util::stream::poll_fn(move |context| arriving.poll_recv(context)));
    let head = begun.await.unwrap_or_else(|cause| Err(Error::internal(cause)));
    head.and_then(|head| head.body(body).map_err(Error::internal))
        .unwrap_or_else(|error| frame::failure(&app.store, &error))
}

fn send(app: &App, query: &Query, pipe: &mut Pipe) -> Result<()> {
    let checkpoint = app.store.get_held(query.need("ref")?)?;
    let opened = app.store.open_source(SourceName::Ref(checkpoint.id.to_string()))?;
    if let Some(path) = query.get("file") {
        let entry = files(&opened)?.iter().find(|entry| entry.path == path);
        let missing = || Error::new(ErrorKind::NotFound, format!("{} has no file {path:?}", checkpoint.label()));
        let entry = entry.ok_or_else(missing)?;
        pipe.announce(base_name(entry), Some(entry.size));
        return io::copy(&mut reading(entry), pipe).map(drop).map_err(engine_error);
    }
    if query.get("as") == Some("tar") {
        pipe.announce(&format!("{}.tar", stem(&checkpoint, None)), None);
        return archive(files(&opened)?, &checkpoint, pipe).map_err(engine_error);
    }
    pipe.announce(&format!("{}.safetensors", stem(&checkpoint, query.get("key"))), None);
    opened.stream_safetensors(query.get("key"), pipe)
}

fn files(opened: &OpenedSource) -> Result<&[FileEntry]> {
    match opened.files() {
        Some(files) => Ok(files.entries()),
        // The reader knows if the manifest is to blame.
        None => opened.reader().and_then(|reader| {
            Err(Error::new(ErrorKind::NotFound, format!("{} holds state, not files", reader.label()))
                .hint("download it as safetensors"))
        }),
    }
}

fn archive(entries: &[FileEntry], checkpoint: &Checkpoint, pipe: &mut Pipe) -> io::Result<()> {
    let mut archive = tar::Builder::new(pipe);
    for entry in entries {
        let mut header = tar::Header::new_gnu();
        header.set_size(entry.size);
        header.set_mode(if entry.executable { 0o755 } else { 0o644 });
        header.set_mtime(checkpoint.created.as_second().try_into().unwrap_or(0));
        // It refuses a path that leads outside.
        archive.append_data(&mut header, &entry.path, reading(entry))?;
    }
    archive.finish()
}

pub fn base_name(entry: &FileEntry) -> &str {
    entry.path.rsplit('/').next().unwrap_or_default()
}

/// Such as `gpt2-1200-model`.
pub fn stem(checkpoint: &Checkpoint, key: Option<&str>) -> String {
    let which = checkpoint.step.map(|step| step.to_string()).or(checkpoint.name.clone());
    let parts = [checkpoint.run.clone(), which.unwrap_or_else(|| checkpoint.id.short())];
    let stem = parts.into_iter().chain(key.map(String::from)).collect::<Vec<_>>().join("-");
    let mut plain = stem.replace(|c: char| !c.is_alphanumeric() && !"-_.".contains(c), "_");
    while plain.len() > LONGEST_STEM {
        plain.pop();
    }
    plain.trim_start_matches(['.', '-']).into()
}

/// Names the file twice: in plain ASCII, and in full for the clients that can take it.
fn disposition(name: &str) -> String {
    let name = display::escape(name).replace(['/', '\\'], "_");
    let ascii = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "_");
    format!("attachment; filename=\"{ascii}\"; filename*=UTF-8''{}", utf8_percent_encode(&name, NON_ALPHANUMERIC))
}

fn reading(entry: &FileEntry) -> impl Read {
    BufReader::with_capacity(READ_AHEAD.min(entry.size as usize).max(1), Reading { entry, position: 0 })
}

struct Reading<'a> {
    entry: &'a FileEntry,
    position: u64,
}

impl Read for Reading<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = (self.entry.size - self.position).min(buffer.len() as u64);
        self.entry.read_at(self.position, &mut buffer[..length as usize]).map_err(io::Error::other)?;
        self.position += length;
        Ok(length as usize)
    }
}

fn engine_error(cause: io::Error) -> Error {
    cause.downcast().unwrap_or_else(|cause| Error::new(ErrorKind::Unsupported, format!("cannot send it: {cause}")))
}

/// The writing end of a response.
struct Pipe {
    head: Builder,
    /// Until the first piece is sent.
    begin: Option<oneshot::Sender<Result<Builder>>>,
    pieces: mpsc::Sender<Result<Bytes>>,
    piece: Vec<u8>,
}

impl Pipe {
    fn announce(&mut self, name: &str, size: Option<u64>) {
        let head = Builder::new().header(header::CONTENT_TYPE, "application/octet-stream");
        let head = head.header(header::CONTENT_DISPOSITION, disposition(name));
        self.head = size.into_iter().fold(head, |head, size| head.header(header::CONTENT_LENGTH, size));
    }

    /// If this fails, the client has gone.
    fn end(mut self, sent: Result<()>) {
        match sent {
            Ok(()) => _ = self.flush(),
            Err(error) => match self.begin {
                Some(begin) => _ = begin.send(Err(error)),
                None => _ = self.pieces.blocking_send(Err(error)),
            },
        }
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.piece.len() == PIECE {
            self.flush()?;
        }
        let length = bytes.len().min(PIECE - self.piece.len());
        self.piece.extend_from_slice(&bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.begin.take().map(|begin| begin.send(Ok(std::mem::take(&mut self.head))));
        let piece = std::mem::replace(&mut self.piece, Vec::with_capacity(PIECE));
        self.pieces.blocking_send(Ok(piece.into())).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}
