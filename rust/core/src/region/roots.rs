//! The file systems that hold regions.

use std::env;
use std::path::{Path, PathBuf};

/// `statfs` types that are memory or another machine, and so no place to spill to.
const NOT_LOCAL_DISK: [u32; 12] = [
    0x0102_1994, // tmpfs
    0x8584_58f6, // ramfs
    0x0000_6969, // NFS
    0x0bd0_0bd0, // Lustre
    0x4750_4653, // GPFS
    0x00c3_6400, // Ceph
    0x1983_0326, // BeeGFS
    0x1803_1977, // WekaFS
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
    usual.filter(|path| is_local_disk(path)).collect()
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

fn is_local_disk(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|stats| !NOT_LOCAL_DISK.contains(&(stats.f_type as u32)))
}
