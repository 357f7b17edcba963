//! Space set aside for the database, so that a stop or a delete can be recorded on a full disk. It is apart from
//! the block store's reserve, which one large save can use up, and is given back a little at a time, since
//! whatever filled the disk may take what is freed.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::FallocateFlags;

use crate::units::MIB;
use crate::{Error, Result};

const RESERVED: u64 = 16 * MIB;
/// Enough for dozens of commits.
const STEP: u64 = MIB;

pub(crate) struct Headroom(File);

impl Headroom {
    /// `path` is beside the database.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let headroom = Self(file.map_err(Error::file("creating", path))?);
        headroom.make_room();
        Ok(headroom)
    }

    /// Call it before a commit. It also takes the space back once there is plenty.
    pub(crate) fn make_room(&self) {
        let adjust = || {
            let disk = rustix::fs::fstatvfs(&self.0)?;
            let (free, held) = (disk.f_bavail.saturating_mul(disk.f_frsize), self.0.metadata()?.len());
            if free < STEP / 2 {
                self.0.set_len(held.saturating_sub(STEP))?;
            } else if held < RESERVED && free > 4 * RESERVED {
                rustix::fs::fallocate(&self.0, FallocateFlags::empty(), 0, RESERVED)?;
            }
            io::Result::Ok(())
        };
        if let Err(error) = adjust() {
            tracing::debug!("keeping space for the database: {error}");
        }
    }
}
