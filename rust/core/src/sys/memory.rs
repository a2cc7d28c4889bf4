//! How much more memory this process may use before the kernel kills something.

use std::fs;
use std::path::Path;

/// The file names of one cgroup version's memory controller.
struct Controller {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    reclaimable: [&'static str; 2],
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_active_file", "total_inactive_file"],
};

const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: ["active_file", "inactive_file"],
};

/// The memory that is still available: the least of the machine and of every cgroup that this process
/// is in. Page cache counts as available.
pub fn available_bytes() -> u64 {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> u64 {
    let available_kib = field(&read(&root.join("proc/meminfo")), "MemAvailable:");
    let mut least = available_kib.map_or(u64::MAX, |kib| kib.saturating_mul(1024));
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let mut parts = line.splitn(3, ':').skip(1);
        let (controller, group) = match (parts.next(), parts.next()) {
            (Some(""), Some(group)) => (V2, group),
            (Some(names), Some(group)) if names.split(',').any(|name| name == "memory") => {
                (V1, group)
            }
            _ => continue,
        };
        // A container sees only the lower part of its path, mounted at the top.
        for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
            let directory = root.join(controller.mount).join(ancestor);
            least = least.min(controller.available_bytes(&directory).unwrap_or(u64::MAX));
        }
    }
    least
}

impl Controller {
    fn available_bytes(&self, directory: &Path) -> Option<u64> {
        let number = |name: &str| read(&directory.join(name)).trim().parse::<u64>().ok();
        let limit = self.limits.iter().filter_map(|name| number(name)).min()?;
        let stat = read(&directory.join("memory.stat"));
        let reclaimable: u64 = self.reclaimable.iter().filter_map(|name| field(&stat, name)).sum();
        Some(limit.saturating_sub(number(self.usage)?.saturating_sub(reclaimable)))
    }
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn field(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available_with(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemAvailable:  100 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        available_under(root.path())
    }

    #[test]
    fn without_a_cgroup_limit_the_machine_decides() {
        let files = [("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        assert_eq!(available_with(&files), 102_400);
    }

    #[test]
    fn a_limit_on_an_ancestor_counts_and_page_cache_does_not() {
        let files = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "9000\n"),
            ("sys/fs/cgroup/job/memory.current", "8000\n"),
            ("sys/fs/cgroup/job/memory.stat", "file 7000\nactive_file 1000\ninactive_file 2000\n"),
        ];
        assert_eq!(available_with(&files), 4000);
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_top() {
        let files = [
            ("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "2000\n"),
        ];
        assert_eq!(available_with(&files), 3000);
    }
}
