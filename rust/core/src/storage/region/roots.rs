//! The *roots*: the directories, such as `/dev/shm` and `/tmp`, under which regions and caches lie.

use std::env;
use std::path::{Path, PathBuf};

/// The numbers by which `statfs` names file systems.
const MEMORY: [u32; 2] = [
    0x0102_1994, // tmpfs
    0x8584_58f6, // ramfs
];
const NETWORK: [u32; 21] = [
    0x0000_6969, // NFS
    0x0bd0_0bd0, // Lustre
    0x4750_4653, // GPFS
    0x00c3_6400, // Ceph
    0x1983_0326, // BeeGFS
    0x1803_1977, // WekaFS
    0xaad7_aaea, // PanFS
    0x2003_0528, // OrangeFS
    0xbeef_dead, // StorNext
    0x0131_11a8, // IBRIX
    0x5346_414f, // OpenAFS
    0x6b41_4653, // the kernel's AFS
    0x7375_7245, // Coda
    0x7461_636f, // OCFS2
    0x0116_1970, // GFS2
    0x6163_6673, // ACFS
    0x0000_517b, // SMB
    0xff53_4d42, // CIFS
    0xfe53_4d42, // SMB2
    0x0102_1997, // 9P
    0x6573_5546, // FUSE
];

fn from_environment(name: &str) -> Option<PathBuf> {
    std::path::absolute(env::var_os(name)?).ok()
}

pub fn memory() -> PathBuf {
    from_environment("SHMSTREAM_SHM_DIR").unwrap_or_else(|| "/dev/shm".into())
}

/// Where decoded shards may go when memory is short, best first.
pub fn disks() -> Vec<PathBuf> {
    if let Some(chosen) = from_environment("SHMSTREAM_CACHE_DIR") {
        return vec![chosen];
    }
    let usual = from_environment("TMPDIR").into_iter().chain(["/tmp".into(), "/var/tmp".into()]);
    usual.filter(|path| type_of(path).is_some() && !is_memory(path) && !is_network(path)).collect()
}

/// Every root, once.
pub fn all() -> Vec<PathBuf> {
    let mut roots = Vec::new();
    for root in [memory()].into_iter().chain(disks()).filter_map(|root| root.canonicalize().ok()) {
        if !roots.contains(&root) {
            roots.push(root);
        }
    }
    roots
}

pub fn is_memory(path: &Path) -> bool {
    type_of(path).is_some_and(|found| MEMORY.contains(&found))
}

pub fn is_network(path: &Path) -> bool {
    type_of(path).is_some_and(|found| NETWORK.contains(&found))
}

fn type_of(path: &Path) -> Option<u32> {
    rustix::fs::statfs(path).ok().map(|stats| stats.f_type as u32)
}
