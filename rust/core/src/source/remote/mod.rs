//! A prefix in an object store, or a directory on a web server.

mod client;
mod credentials;
mod download;
mod exchange;
mod runtime;
mod stores;

use std::io::Read;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};

use futures_util::{StreamExt, TryStreamExt, stream};
pub use object_store::UpdateVersion as Revision;
use object_store::path::Path as Key;
use object_store::{Error as Fault, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use client::Object;
use download::Download;
use runtime::Connection;
pub use stores::{Endpoint, Service};

use super::{Found, Handle, Source, SourceFile, Version};
use crate::error::{Error, Interrupt, Kind, Result};
use crate::sys::fork::PerProcess;
use crate::sys::{SECOND, nanoseconds};

const SMALL_REQUESTS_AT_ONCE: usize = 64;

pub struct Remote {
    endpoint: Endpoint,
    prefix: String,
    root: PathBuf,
    identity: u64,
    connection: PerProcess<OnceLock<Arc<Connection>>>,
}

impl Remote {
    /// `root` and `server` hold no secret, and together they identify the place.
    pub fn new(endpoint: Endpoint, prefix: String, root: String, server: &str) -> Self {
        let identity = xxh3_64(format!("{server}\0{root}").as_bytes());
        Self { endpoint, prefix, root: root.into(), identity, connection: PerProcess::new() }
    }

    pub fn put(&self, name: &str, content: Vec<u8>, interrupt: Interrupt) -> Result<()> {
        let (connection, object) = (self.connection()?, self.object("write", name)?);
        let (key, payload) = (&object.key, &PutPayload::from(content));
        let put =
            |store: Arc<dyn ObjectStore>| async move { store.put(key, payload.clone()).await };
        connection.wait(connection.client.request(&object, put), interrupt)?.map(drop)
    }

    /// Writes only over the `expected` revision, or without one only where there is no object.
    /// Says whether it did.
    pub fn put_if(
        &self,
        name: &str,
        content: Vec<u8>,
        expected: Option<Revision>,
        interrupt: Interrupt,
    ) -> Result<bool> {
        let (connection, object) = (self.connection()?, self.object("write", name)?);
        let (key, payload) = (&object.key, &PutPayload::from(content));
        let mode = &expected.map_or(PutMode::Create, PutMode::Update);
        let put = |store: Arc<dyn ObjectStore>| async move {
            match store.put_opts(key, payload.clone(), mode.clone().into()).await {
                Err(Fault::AlreadyExists { .. } | Fault::Precondition { .. }) => Ok(false),
                written => written.map(|_| true),
            }
        };
        Ok(connection.wait(connection.client.request(&object, put), interrupt)??.0)
    }

    /// An object's revision, and its age in seconds by the store's clock.
    pub fn revision(&self, name: &str, interrupt: Interrupt) -> Result<(Revision, i64)> {
        let (connection, object) = (self.connection()?, self.object("open", name)?);
        let key = &object.key;
        let head = |store: Arc<dyn ObjectStore>| async move { store.head(key).await };
        let (meta, answer) =
            connection.wait(connection.client.request(&object, head), interrupt)??;
        let modified = meta.last_modified.timestamp();
        let age = if modified == 0 { 0 } else { answer.date / SECOND - modified };
        Ok((Revision { e_tag: meta.e_tag, version: meta.version }, age))
    }

    pub fn delete(&self, name: &str, interrupt: Interrupt) -> Result<()> {
        let (connection, object) = (self.connection()?, self.object("delete", name)?);
        let key = &object.key;
        let delete = |store: Arc<dyn ObjectStore>| async move { store.delete(key).await };
        match connection.wait(connection.client.request(&object, delete), interrupt)? {
            Err(error) if error.kind != Kind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    fn connection(&self) -> Result<&Arc<Connection>> {
        let slot = self.connection.get();
        match slot.get() {
            Some(connection) => Ok(connection),
            None => Connection::to(&self.endpoint).map(|made| slot.get_or_init(|| made)),
        }
    }

    fn object(&self, action: &'static str, name: &str) -> Result<Object> {
        let parts = Path::new(name).components().filter(|part| *part != Component::CurDir);
        let inner: PathBuf = parts.collect();
        let path = self.root.join(&inner);
        match Key::parse(Path::new(&self.prefix).join(inner).to_string_lossy()) {
            Ok(key) => Ok(Object { action, key, path }),
            Err(_) => Err(Error::config(format_args!("{path:?} is not a valid object name"))),
        }
    }

    async fn version(&self, name: &str) -> Result<Version> {
        let object = self.object("open", name)?;
        let key = &object.key;
        let head = |store: Arc<dyn ObjectStore>| async move { store.head(key).await };
        let (meta, answer) = self.connection()?.client.request(&object, head).await?;
        Ok(self.version_of(&meta, answer.date, answer.accepts_ranges))
    }

    /// `seen` is the time of the answer.
    fn version_of(&self, meta: &ObjectMeta, seen: i64, accepts_ranges: bool) -> Version {
        let modified = nanoseconds(meta.last_modified.timestamp(), 0);
        // A date has whole seconds, so the file can change again under the same one.
        let is_settled = modified != 0 && seen - modified >= 2 * SECOND;
        let etag = download::etag_of(meta);
        // A web server makes its ETags from that date.
        let is_web = self.endpoint.service == Service::Http;
        // Some services quote it in one answer and not in another.
        let validator = etag.map_or_else(|| modified.to_string(), |etag| etag.replace('"', ""));
        let tag = xxh3_128(format!("{}\0{validator}", meta.size).as_bytes());
        Version {
            bytes: meta.size,
            tag,
            write_tag: tag as u64,
            is_vague: !is_settled && (etag.is_none() || is_web && modified != 0),
            modified,
            seen,
            has_ranges: accepts_ranges || !is_web,
            handle: Handle::Etag(etag.map(Into::into)),
        }
    }
}

impl Source for Remote {
    fn root(&self) -> &Path {
        &self.root
    }

    fn identity(&self) -> u64 {
        self.identity
    }

    fn is_mounted(&self) -> bool {
        false
    }

    fn takes_small_reads(&self) -> bool {
        self.endpoint.takes_small_reads
    }

    fn find(&self, names: &[&str], interrupt: Interrupt) -> Vec<Result<Version>> {
        let versions = stream::iter(names).map(|name| self.version(name));
        let versions = versions.buffered(SMALL_REQUESTS_AT_ONCE).collect();
        let found = self.connection().and_then(|connection| connection.wait(versions, interrupt));
        found.unwrap_or_else(|error| vec![Err(error); names.len()])
    }

    fn list(&self, is_wanted: &dyn Fn(&str) -> bool, interrupt: Interrupt) -> Result<Vec<Found>> {
        if self.endpoint.service == Service::Http {
            let problem =
                format_args!("cannot list {}: a web server has no listing", self.root.display());
            return Err(Error::new(Kind::NotFound, problem)
                .advising("Name the files, as in part-{00..99}.tar"));
        }
        let (connection, object) = (self.connection()?, self.object("list", "")?);
        let list = |store: Arc<dyn ObjectStore>| store.list(Some(&object.key)).try_collect();
        let (listed, answer): (Vec<_>, _) =
            connection.wait(connection.client.request(&object, list), interrupt)??;
        let found = |meta: ObjectMeta| {
            let parts: Vec<_> = meta.location.prefix_match(&object.key)?.collect();
            let name = parts.iter().map(AsRef::as_ref).collect::<Vec<&str>>().join("/");
            let version = self.version_of(&meta, answer.date, true);
            (!name.is_empty() && is_wanted(&name)).then_some(Found { name, version })
        };
        let mut found: Vec<_> = listed.into_iter().filter_map(found).collect();
        // Some programs mark a directory with an empty object.
        let parents =
            found.iter().flat_map(|f| f.name.match_indices('/').map(|(at, _)| &f.name[..at]));
        let parents: FxHashSet<String> =
            FxHashSet::from_iter(parents).into_iter().map(Into::into).collect();
        found.retain(|file| file.version.bytes > 0 || !parents.contains(&file.name));
        Ok(found)
    }

    fn open<'a>(
        &'a self,
        file: &'a SourceFile,
        range: Range<u64>,
        interrupt: Interrupt<'a>,
    ) -> Result<Box<dyn Read + 'a>> {
        let object = self.object("read", &file.name)?;
        Ok(Box::new(Download::new(self.connection()?, object, &file.version, range, interrupt)))
    }

    fn read_ranges(
        &self,
        ranges: &[(&SourceFile, Range<u64>)],
        interrupt: Interrupt,
    ) -> Result<Vec<Vec<u8>>> {
        let connection = self.connection()?;
        let read = async |(file, range): &(&SourceFile, Range<u64>)| {
            let object = self.object("read", &file.name)?;
            download::range(&connection.client, &object, &file.version, range.clone()).await
        };
        let reads = stream::iter(ranges).map(read).buffered(SMALL_REQUESTS_AT_ONCE);
        connection.wait(reads.try_collect(), interrupt)?
    }
}
