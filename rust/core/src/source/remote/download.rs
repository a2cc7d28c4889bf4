//! Reads one version of an object in order, through several ranged requests at once.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderValue};
use object_store::client::{HttpError, HttpErrorKind};
use object_store::{Error as Fault, GetOptions, ObjectMeta, ObjectStore};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::JoinHandle;

use super::client::{Client, Object};
use super::exchange::{self, ExtraHeaders};
use super::runtime::Connection;
use super::stores::Service;
use crate::error::{Error, Interrupt, Kind, Result};
use crate::io::compression::Compression;
use crate::source::{Handle, Version};
use crate::sys::nanoseconds;

const PART_BYTES: u64 = 8 << 20;
const PARTS_AT_ONCE: usize = 4;
/// Enough for a part that comes in TLS records. A whole object's pieces are not left to pile up.
const PIECES_OF_PART: usize = 1024;
const PIECES_OF_OBJECT: usize = 32;

type Piece = Result<Bytes>;

pub struct Download<'a> {
    connection: &'a Connection,
    object: Object,
    version: &'a Version,
    interrupt: Interrupt<'a>,
    /// What has not been asked for yet.
    rest: Range<u64>,
    parts: VecDeque<(Receiver<Piece>, JoinHandle<()>)>,
    piece: Bytes,
}

impl<'a> Download<'a> {
    pub fn new(
        connection: &'a Connection,
        object: Object,
        version: &'a Version,
        rest: Range<u64>,
        interrupt: Interrupt<'a>,
    ) -> Self {
        let (parts, piece) = Default::default();
        Self { connection, object, version, interrupt, rest, parts, piece }
    }

    fn ask_ahead(&mut self) {
        let (part_bytes, pieces) =
            match self.version.has_ranges && self.connection.client.endpoint.takes_small_reads {
                true => (PART_BYTES, PIECES_OF_PART),
                false => (self.version.bytes, PIECES_OF_OBJECT),
            };
        while self.parts.len() < PARTS_AT_ONCE && !self.rest.is_empty() {
            let range = self.rest.start..(self.rest.start + part_bytes).min(self.rest.end);
            self.rest.start = range.end;
            let (sender, receiver) = mpsc::channel(pieces);
            let (client, object) = (self.connection.client.clone(), self.object.clone());
            let version = self.version.clone();
            let task = async move { send_range(&client, &object, &version, range, sender).await };
            self.parts.push_back((receiver, self.connection.spawn(task)));
        }
    }

    fn next_piece(&mut self) -> Result<Option<Bytes>> {
        loop {
            self.ask_ahead();
            let Some((pieces, _)) = self.parts.front_mut() else { return Ok(None) };
            let piece = match pieces.try_recv() {
                Ok(piece) => Some(piece),
                Err(_) => self.connection.wait(pieces.recv(), self.interrupt)?,
            };
            match piece {
                Some(piece) => return piece.map(Some),
                None => self.parts.pop_front(),
            };
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let Some(piece) = self.next_piece().map_err(io::Error::other)? else { return Ok(0) };
            self.piece = piece;
        }
        let len = buffer.len().min(self.piece.len());
        self.piece.copy_to_slice(&mut buffer[..len]);
        Ok(len)
    }
}

impl Drop for Download<'_> {
    fn drop(&mut self) {
        self.parts.iter().for_each(|(_, task)| task.abort());
        for (_, task) in self.parts.drain(..) {
            // Lets the runtime close the socket.
            drop(self.connection.wait(task, &|| true));
        }
    }
}

pub async fn range(
    client: &Client,
    object: &Object,
    version: &Version,
    range: Range<u64>,
) -> Result<Vec<u8>> {
    if !version.has_ranges {
        let path = object.path.display();
        return Err(Error::new(Kind::Io, format_args!("the server of {path} takes no ranges")));
    }
    let (sender, mut receiver) = mpsc::channel::<Piece>(PIECES_OF_OBJECT);
    let collect = async move {
        let mut bytes = Vec::new();
        while let Some(piece) = receiver.recv().await {
            bytes.extend_from_slice(&piece?);
        }
        Ok(bytes)
    };
    tokio::join!(send_range(client, object, version, range, sender), collect).1
}

/// Sends exactly those bytes, or an error. After a fault it goes on from where it was.
async fn send_range(
    client: &Client,
    object: &Object,
    version: &Version,
    range: Range<u64>,
    sender: Sender<Piece>,
) {
    let (next, end, pieces) = (&AtomicU64::new(range.start), range.end, &sender);
    let get = |store: Arc<dyn ObjectStore>| async move {
        let rest = next.load(Relaxed)..end;
        if rest.is_empty() {
            return Ok(());
        }
        let response = request(&*store, client.endpoint.service, object, version, rest).await?;
        let (Range { start: mut at, end: stated_end }, mut body) =
            (response.range.clone(), response.into_stream());
        while next.load(Relaxed) < end {
            let piece = body.try_next().await?.ok_or_else(cut_short)?;
            let place = |position: u64| (position.saturating_sub(at) as usize).min(piece.len());
            let wanted = piece.slice(place(next.load(Relaxed))..place(end));
            at += piece.len() as u64;
            // The last piece waits for the body's end: its reader may never ask for more.
            let mut received = at;
            while received == stated_end
                && let Some(more) = body.try_next().await?
            {
                received += more.len() as u64;
            }
            if received > stated_end {
                return Err(wrong_length());
            }
            next.fetch_add(wanted.len() as u64, Relaxed);
            let _ = pieces.send(Ok(wanted)).await;
        }
        Ok(())
    };
    if let Err(error) = client.request_with_progress(object, next, get).await {
        let _ = sender.send(Err(error)).await;
    }
}

/// The answer starts at `range` or before it.
async fn request(
    store: &dyn ObjectStore,
    service: Service,
    object: &Object,
    version: &Version,
    range: Range<u64>,
) -> object_store::Result<object_store::GetResult> {
    let etag = match &version.handle {
        Handle::Etag(etag) => etag.as_deref(),
        Handle::Inode(_) => None,
    };
    let if_match = etag.filter(|etag| !etag.starts_with("W/")).map(String::from);
    let mut whole = GetOptions { if_match, ..GetOptions::default() };
    if service == Service::Google {
        // Otherwise Google unpacks an object that is marked as gzip, and passes over the range.
        let accepted = [(ACCEPT_ENCODING, HeaderValue::from_static("gzip"))];
        whole.extensions.insert(ExtraHeaders(HeaderMap::from_iter(accepted)));
    }
    let range = (version.has_ranges && range != (0..version.bytes)).then(|| range.into());
    let response = match store.get_opts(&object.key, GetOptions { range, ..whole.clone() }).await {
        Err(Fault::NotSupported { .. }) => store.get_opts(&object.key, whole).await?,
        response => response?,
    };
    let answer = exchange::last();
    if let Some(encoding) = answer.content_encoding.or(answer.stored_encoding)
        && (answer.content_encoding.is_none() || !is_unpacked_by_reader(object))
    {
        return Err(unusable(format!(
            "it has Content-Encoding: {encoding}, so its size is not that of its content. Upload \
             it without that, either uncompressed or with an ending such as .gz"
        )));
    }
    // Not every server heeds If-Match.
    let meta = &response.meta;
    let is_same = match etag.zip(etag_of(meta)) {
        Some((expected, found)) => {
            let [a, b] =
                [expected, found].map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            a == b
        }
        None => nanoseconds(meta.last_modified.timestamp(), 0) == version.modified,
    };
    if !is_same || meta.size != version.bytes {
        return Err(Fault::Precondition { path: String::new(), source: "another version".into() });
    }
    let stated_bytes = response.range.end - response.range.start;
    if answer.content_length.is_some_and(|length| length != stated_bytes) {
        return Err(wrong_length());
    }
    Ok(response)
}

/// Going by its name. A tar is unpacked if its first bytes call for that.
fn is_unpacked_by_reader(object: &Object) -> bool {
    let name = object.key.as_ref().to_lowercase();
    Compression::stem(&name) != name || name.ends_with(".tar") || name.ends_with(".tgz")
}

/// Some servers send an empty one for every object.
pub fn etag_of(meta: &ObjectMeta) -> Option<&str> {
    meta.e_tag.as_deref().filter(|etag| !etag.trim_matches('"').is_empty())
}

fn wrong_length() -> Fault {
    unusable("the answer does not have the length that the server states".into())
}

/// An answer that another try would not improve.
fn unusable(problem: String) -> Fault {
    Fault::Generic { store: "HTTP", source: problem.into() }
}

fn cut_short() -> Fault {
    let cause = HttpError::new_boxed(HttpErrorKind::Interrupted, "the answer ended early".into());
    Fault::Generic { store: "HTTP", source: Box::new(cause) }
}
