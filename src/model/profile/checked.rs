//! Remembers what was learned from the last profile that passed its checks. A load makes several plans, and each would
//! otherwise read the whole file.

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use foldhash::HashMap;

use super::entry::Findings;
use crate::support::lock::lock;
use crate::support::shared_file::SharedFile;
use crate::table::Metadata;

/// A file that is written twice within this time may keep its timestamp.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(2);

/// The findings about each entry, by its key.
pub(super) type AllFindings = HashMap<String, Findings>;

/// One state of a file. The metadata includes the checksum of the data.
#[derive(PartialEq)]
pub(super) struct Version {
    /// It changes whenever the file is replaced, even by one with the same time of modification.
    identity: Identity,
    len: u64,
    modified: SystemTime,
    metadata: Metadata,
}

static LAST: Mutex<Option<(Version, Arc<AllFindings>)>> = Mutex::new(None);

impl Version {
    /// Returns `None` if a change of the file could go unnoticed.
    pub fn of(file: &SharedFile, metadata: &Metadata) -> Option<Self> {
        let status = file.with_file(fs::File::metadata).ok()?;
        let modified =
            status.modified().ok().filter(|time| time.elapsed().is_ok_and(|age| age > TIMESTAMP_RESOLUTION))?;
        metadata.contains_key(super::CHECKSUM_KEY).then(|| Self {
            identity: identity(&status),
            len: status.len(),
            modified,
            metadata: metadata.clone(),
        })
    }

    pub fn findings(&self) -> Option<Arc<AllFindings>> {
        lock(&LAST).as_ref().filter(|(version, _)| version == self).map(|(_, findings)| findings.clone())
    }

    pub fn remember(self, findings: AllFindings) {
        *lock(&LAST) = Some((self, Arc::new(findings)));
    }
}

#[cfg(unix)]
type Identity = [i128; 4];
#[cfg(not(unix))]
type Identity = Option<SystemTime>;

#[cfg(unix)]
fn identity(status: &fs::Metadata) -> Identity {
    use std::os::unix::fs::MetadataExt;
    [status.dev().into(), status.ino().into(), status.ctime().into(), status.ctime_nsec().into()]
}

#[cfg(not(unix))]
fn identity(status: &fs::Metadata) -> Identity {
    status.created().ok()
}
