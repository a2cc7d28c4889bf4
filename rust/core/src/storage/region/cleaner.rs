//! Finds jobs' regions and removes the dead ones. That is safe while other jobs run, also in
//! other PID namespaces, because locks and not process ids tell which jobs live.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::directory::{Directory, LIVENESS_BYTE, MEMBERS, USER_PREFIX, is_job_name};
use super::{DECODES, roots};
use crate::sys::lock::LockFile;

#[derive(Debug)]
pub struct RegionReport {
    pub job: String,
    pub path: PathBuf,
    pub is_live: bool,
    pub is_removed: bool,
    pub bytes: u64,
    /// How many shards have been decoded into it.
    pub decodes: u64,
}

#[derive(Debug, Default)]
pub struct JobsReport {
    pub regions: Vec<RegionReport>,
    /// Directories that are not this user's, and were not looked into.
    pub foreign: Vec<PathBuf>,
    pub failures: Vec<(PathBuf, io::Error)>,
}

/// Lists this user's regions under every root, and removes the dead ones if asked to.
pub fn scan_jobs(remove_dead: bool) -> JobsReport {
    let mut report = JobsReport::default();
    for root in roots::all() {
        report.visit(&root, remove_dead, |user, name| {
            let job = user.child(name)?;
            let (is_live, decodes) = inspect(&job)?;
            let bytes = job.bytes()?;
            let is_removed = remove_dead && !is_live && user.remove_job_if_dead(name)?;
            let path = job.path;
            Ok(Some(RegionReport { job: name.into(), path, is_live, is_removed, bytes, decodes }))
        });
    }
    report
}

/// Removes this user's dead jobs under `root`, as far as it can.
pub fn remove_dead_jobs(root: &Path) {
    JobsReport::default().visit(root, true, |user, name| {
        if !inspect(&user.child(name)?)?.0 {
            user.remove_job_if_dead(name)?;
        }
        Ok(None)
    });
}

impl JobsReport {
    fn visit(
        &mut self,
        root: &Path,
        remove_empty: bool,
        on_job: impl Fn(&Directory, &str) -> io::Result<Option<RegionReport>>,
    ) {
        let entries = std::fs::read_dir(root).into_iter().flatten().flatten();
        for path in entries.map(|entry| entry.path()).filter(|path| is_user_name(path)) {
            let opened = Directory::open_own(&path).and_then(|user| Ok((user.names()?, user)));
            let (names, user) = match opened {
                Ok(opened) => opened,
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                Err(_) => {
                    self.foreign.push(path);
                    continue;
                }
            };
            for name in names.iter().filter(|name| is_job_name(name)) {
                match on_job(&user, name) {
                    Ok(report) => self.regions.extend(report),
                    // Its last member or another cleaner got there first.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => self.failures.push((path.join(name), error)),
                }
            }
            if remove_empty {
                user.remove_if_empty();
            }
        }
    }
}

fn is_user_name(path: &Path) -> bool {
    let suffix = path.file_name().and_then(|name| name.to_str()?.strip_prefix(USER_PREFIX));
    suffix.is_some_and(|suffix| suffix.split('.').all(|number| number.parse::<u32>().is_ok()))
}

/// Whether the job has a member, and its count of decodes. Takes no lock, so it disturbs no one.
fn inspect(job: &Directory) -> io::Result<(bool, u64)> {
    let members = match LockFile::open(job, MEMBERS, OFlags::empty()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((false, 0)),
        opened => opened?,
    };
    let mut decodes = [0; size_of::<u64>()];
    members.file().read_at(&mut decodes, (DECODES * size_of::<u64>()) as u64)?;
    Ok((members.is_locked_by_another(LIVENESS_BYTE)?, u64::from_ne_bytes(decodes)))
}
