//! Memory that was saved with a disk: by a pause, for a live fork, or under a name. It is restored only onto
//! exactly that disk. Recent images stay in the host's memory, so that waking them reads nothing.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use slipway_blockstore::Root;
use slipway_vmm::Shape;

use crate::machines::Launched;
use crate::memory::private_bytes;
use crate::memory_image::{Capture, Captured, MemoryImage};
use crate::units::format_size;
use crate::{Control, Error, Guest, Refusal, Result, Sandbox, State, ids};

const KEPT_FOR: Duration = Duration::from_secs(600);
/// Kept images take at most this part of the host's memory.
const SHARE: u64 = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedMemory {
    /// Names its image on hosts that hold one.
    pub(crate) id: String,
    /// A live fork's memory is never stored: it is needed only until the copies have started.
    pub(crate) root: Option<Root>,
    pub(crate) disk: Root,
    pub(crate) shape: Shape,
    /// The release of the kernel in it.
    pub(crate) kernel: Option<String>,
    /// Whether variables or secret files were ever in it.
    pub(crate) secrets: bool,
    /// The guest has run on from it, so it serves only as the base of the next pause.
    pub(crate) used: bool,
}

impl Sandbox {
    /// The memory that its next start carries on from.
    pub fn saved_memory(&self) -> Option<&SavedMemory> {
        let fits = |saved: &&SavedMemory| Some(saved.disk) == self.root && saved.shape == self.size.shape();
        self.memory.as_ref().filter(|saved| !saved.used).filter(fits)
    }

    pub(crate) fn memory_root(&self) -> Option<Root> {
        self.memory.as_ref()?.root
    }

    /// Describes memory that was just saved with `disk`.
    pub(crate) fn memory_with(&self, id: &str, root: Option<Root>, disk: Root) -> SavedMemory {
        let secrets = self.held_secrets || self.memory.as_ref().is_some_and(|earlier| earlier.secrets);
        let kernel = self.last_kernel().map(Into::into);
        SavedMemory { id: id.into(), root, disk, shape: self.size.shape(), kernel, secrets, used: false }
    }

    /// The memory of a paused sandbox.
    pub(crate) fn paused_memory(&self) -> Result<&SavedMemory> {
        self.saved_memory().filter(|_| self.state == State::Archived).ok_or_else(|| {
            let message = format!("{} is {}, so it has no memory to keep", self.id, self.state.label());
            Error::conflict("machine_not_running", message)
        })
    }

    /// It runs, or is paused.
    pub(crate) fn ensure_has_memory(&self) -> Result<()> {
        if self.state.is_active() { Ok(()) } else { self.paused_memory().map(drop) }
    }
}

impl SavedMemory {
    /// Secrets cannot be taken out of a running process.
    pub(crate) fn allow_without_env(&self, no_env: bool) -> Result<()> {
        if no_env && self.secrets {
            let message = "this memory holds variables or secrets, so it cannot start without them";
            return Err(Error::conflict("memory_holds_secrets", message));
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Memories {
    /// Every image that something holds.
    known: Mutex<HashMap<String, Weak<MemoryImage>>>,
    /// Those held for no reason but speed, oldest first, with the id of what they belong to.
    kept: Mutex<VecDeque<(String, Arc<MemoryImage>)>>,
    /// Held from the check that an image fits until it is whole.
    assembling: tokio::sync::Mutex<()>,
}

impl Memories {
    pub(crate) fn add(&self, image: &Arc<MemoryImage>) -> String {
        let id = ids::hex::<12>("mem_");
        self.add_as(&id, image);
        id
    }

    fn add_as(&self, id: &str, image: &Arc<MemoryImage>) {
        let mut known = self.known.lock();
        known.retain(|_, image| image.strong_count() > 0);
        known.insert(id.into(), Arc::downgrade(image));
    }

    pub(crate) fn forget(&self, of: &str) {
        self.kept.lock().retain(|(holder, _)| holder != of);
    }

    /// False if there was nothing to let go of.
    pub(crate) fn clear(&self) -> bool {
        !std::mem::take(&mut *self.kept.lock()).is_empty()
    }

    /// Lets go of a sandbox's image once no start will want it.
    pub(crate) fn follow(&self, record: &Sandbox) {
        if record.state == State::Deleted || record.saved_memory().is_none() {
            self.forget(&record.id);
        }
    }
}

impl Control {
    pub(crate) fn keep_image(self: &Arc<Self>, of: &str, image: Arc<MemoryImage>) {
        let (control, this) = (self.clone(), Arc::downgrade(&image));
        let mut kept = self.memories.kept.lock();
        kept.push_back((of.into(), image));
        while kept.iter().map(|(_, image)| image.bytes()).sum::<u64>() > self.memory.total() / SHARE {
            kept.pop_front();
        }
        tokio::spawn(async move {
            tokio::time::sleep(KEPT_FOR).await;
            control.memories.kept.lock().retain(|(_, image)| Arc::as_ptr(image) != this.as_ptr());
        });
    }

    /// An image is put together in the host's memory, where it takes about what the guest does.
    pub(crate) fn room_to_capture(&self, guest: &Guest) -> Result<()> {
        self.room_for_image(private_bytes(guest.machine.pid()))
    }

    /// Adds what did not change, which for a guest that came from saved memory is most of it.
    pub(crate) async fn complete(&self, capture: Capture, memory_bytes: u64) -> Result<Captured> {
        let _turn = self.memories.assembling.lock().await;
        self.room_for_image(capture.base_bytes())?;
        capture.complete(memory_bytes).await
    }

    fn room_for_image(&self, bytes: u64) -> Result<()> {
        let fits =
            || Result::<bool>::Ok(self.memory.available()? >= self.memory_reserve().saturating_add(bytes));
        if fits()? || (self.memories.clear() && fits()?) {
            return Ok(());
        }
        let message = format!(
            "the host has too little memory to hold {} of the guest's beside its reserve",
            format_size(bytes)
        );
        Err(Error::refused(Refusal::Unavailable, "out_of_capacity", message))
    }

    /// A machine that carries on from saved memory, once it has its disk.
    pub(crate) async fn wake(&self, saved: &SavedMemory) -> Result<Launched> {
        let image = {
            let _turn = self.templates.turn(&saved.id).await;
            let held = self.memories.known.lock().get(&saved.id).and_then(Weak::upgrade);
            match (held, saved.root) {
                (Some(image), _) => image,
                (None, Some(root)) => {
                    let image = Arc::new(
                        MemoryImage::load(&self.store, root, |bytes| self.room_for_image(bytes)).await?,
                    );
                    self.memories.add_as(&saved.id, &image);
                    image
                }
                (None, None) => {
                    return Err(Error::Memory(std::io::Error::new(
                        std::io::ErrorKind::NotFound,
                        "the daemon restarted before it was used",
                    )));
                }
            }
        };
        let mut launched = self.launch().await?;
        launched.base = Some(image.restore(&launched.machine, saved.root).await?);
        launched.image = Some(image);
        Ok(launched)
    }
}
