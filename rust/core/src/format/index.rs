//! `index.json`, which is MDS's if it has `shards`, and LitData's if it has `chunks`.

use std::io::Read;
use std::path::Path;

use super::json::JsonReader;
use super::{Listing, Opening, Options, litdata, mds, placeholder};
use crate::error::{Error, Interrupt, Result};

pub enum Index {
    Mds(Box<Listing>),
    LitData(litdata::Index),
}

pub fn read(path: &Path, text: &mut dyn Read, options: &Options) -> Result<Index> {
    let mut head = Vec::new();
    let read = text.take(placeholder::HEAD_BYTES).read_to_end(&mut head);
    read.map_err(|cause| Error::io("read", path, cause))?;
    placeholder::check_head(path, &head)?;
    let text = &mut head.chain(text);
    let (mut mds, mut litdata) = (mds::Parser::new(options.hash), litdata::Index::default());
    let read = JsonReader::read_object(text, |reader, key| match key {
        "version" | "shards" | "shmstream" => mds.read(reader, key),
        "chunks" | "config" => litdata.read(reader, key),
        _ => reader.skip(),
    });
    if litdata.has_chunks() && !mds.has_shards() {
        read.map_err(|flaw| Error::corrupt(path, format!("not a valid LitData index: {flaw}")))?;
        return Ok(Index::LitData(litdata));
    }
    read.map_err(|flaw| Error::corrupt(path, format!("not a valid MDS index: {flaw}")))?;
    mds.finish(path).map(|listing| Index::Mds(listing.into()))
}

impl Index {
    pub fn list(self, opening: &Opening, interrupt: Interrupt) -> Result<Listing> {
        match self {
            Self::Mds(listing) => Ok(*listing),
            Self::LitData(index) => index.list(opening, interrupt),
        }
    }
}
