//! The hashes that an index may list for a file.

use std::str::FromStr;

use digest::DynDigest;
use xxhash_rust::{xxh3::Xxh3, xxh32::Xxh32, xxh64::Xxh64};

use crate::error::{Error, Result};

type Start = fn() -> Hasher;

/// Roughly fastest first.
const ALGORITHMS: [(&str, Start); 17] = [
    ("xxh3_64", || Hasher::Xxh3x64(Box::default())),
    ("xxh3_128", || Hasher::Xxh3x128(Box::default())),
    ("xxh128", || Hasher::Xxh3x128(Box::default())),
    ("xxh64", || Hasher::Xxh64(Xxh64::new(0))),
    ("xxh32", || Hasher::Xxh32(Xxh32::new(0))),
    ("sha1", boxed::<sha1::Sha1>),
    ("sha256", boxed::<sha2::Sha256>),
    ("sha224", boxed::<sha2::Sha224>),
    ("blake2b", boxed::<blake2::Blake2b512>),
    ("md5", boxed::<md5::Md5>),
    ("sha512", boxed::<sha2::Sha512>),
    ("sha384", boxed::<sha2::Sha384>),
    ("blake2s", boxed::<blake2::Blake2s256>),
    ("sha3_224", boxed::<sha3::Sha3_224>),
    ("sha3_256", boxed::<sha3::Sha3_256>),
    ("sha3_384", boxed::<sha3::Sha3_384>),
    ("sha3_512", boxed::<sha3::Sha3_512>),
];

fn boxed<D: DynDigest + Default + Send + 'static>() -> Hasher {
    Hasher::Cryptographic(Box::new(D::default()))
}

/// Ordered by speed, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Algorithm(u8);

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = ALGORITHMS.iter().position(|entry| entry.0 == name);
        found.map(|index| Self(index as u8)).ok_or_else(|| {
            let names = ALGORITHMS.map(|entry| entry.0).join(", ");
            Error::config(format_args!("unknown hash {name:?}: use one of {names}"))
        })
    }
}

impl Algorithm {
    pub fn name(self) -> &'static str {
        ALGORITHMS[usize::from(self.0)].0
    }

    pub fn hasher(self) -> Hasher {
        ALGORITHMS[usize::from(self.0)].1()
    }
}

pub enum Hasher {
    Xxh32(Xxh32),
    Xxh64(Xxh64),
    Xxh3x64(Box<Xxh3>),
    Xxh3x128(Box<Xxh3>),
    Cryptographic(Box<dyn DynDigest + Send>),
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Xxh32(state) => state.update(bytes),
            Self::Xxh64(state) => state.update(bytes),
            Self::Xxh3x64(state) | Self::Xxh3x128(state) => state.update(bytes),
            Self::Cryptographic(state) => state.update(bytes),
        }
    }

    pub fn finish_hex(self) -> String {
        match self {
            Self::Xxh32(state) => hex::encode(state.digest().to_be_bytes()),
            Self::Xxh64(state) => hex::encode(state.digest().to_be_bytes()),
            Self::Xxh3x64(state) => hex::encode(state.digest().to_be_bytes()),
            Self::Xxh3x128(state) => hex::encode(state.digest128().to_be_bytes()),
            Self::Cryptographic(state) => hex::encode(state.finalize()),
        }
    }
}
