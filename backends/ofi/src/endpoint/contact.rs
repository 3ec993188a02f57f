//! Connecting to every peer when a window opens.
//!
//! shm and rxm refuse the first operation to a peer until that peer has polled and accepted a connection. An access that needs
//! no help from its target would then wait for a rank that computes. While a window opens every port polls, so that is when
//! the connections are made. Each port reads one word of each peer, and the provider takes that read once it is connected.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use fabric_contract::{Access, Contexts, Fault, Mapping, Posted, RemoteKey, Span};
use ofi_sys::fi_cq_read;

use super::Endpoint;
use super::posting::posted;
use crate::context::{Context, Operation, Role};
use crate::remote;
use crate::resources::{Region, Resources};

/// A larger job connects on first use, since a connection for each pair would cost more than that wait.
pub(crate) const MOST_CONTACTS: u32 = 256;
const STEP: Duration = Duration::from_micros(50);
const WORD_BYTES: usize = size_of::<u64>();

/// What the provider uses of the reads. The resources keep it for as long as the endpoint is open.
pub(crate) struct ContactMemory {
    /// Peers read its first word, and this port's reads land in the second. The program never looks at either.
    _page: Mapping,
    landing: Span<Region>,
    pub(super) contexts: Contexts<Context>,
}

/// Registers the word that peers read, and returns its key.
pub(crate) fn expose_word(resources: &mut Resources) -> Result<RemoteKey, String> {
    let page = Mapping::new(2 * WORD_BYTES).map_err(|error| error.to_string())?;
    let start = page.bytes().cast::<u8>();
    // SAFETY: the resources keep the page until they have closed its region.
    let registration = unsafe { resources.register(start, page.bytes().len()) }?;
    let landing = Span { start: start.wrapping_add(WORD_BYTES), len: WORD_BYTES, registration };
    resources.contact = Some(ContactMemory { _page: page, landing, contexts: Contexts::default() });
    Ok(registration.remote_key(start))
}

/// The peers that have not been read yet.
pub(super) struct Strangers {
    /// Each one's word, once its card has been looked up.
    words: BTreeMap<u32, RemoteKey>,
    /// How long they are waited for. One that is lost is left for the protocol to find.
    patience: Duration,
}

impl Strangers {
    pub(super) fn new(peers: u32, peer_timeout: Duration) -> Self {
        let words = (0..peers).map(|peer| (peer, RemoteKey::default())).collect();
        // The port gives no sign of life meanwhile.
        Self { words, patience: peer_timeout / 4 }
    }

    pub(super) fn note_word(&mut self, peer: u32, word: RemoteKey) {
        self.words.entry(peer).and_modify(|known| *known = word);
    }
}

impl Endpoint {
    pub(super) fn connect_to_all(&mut self) -> Result<(), Fault> {
        let start = Instant::now();
        while !self.strangers.words.is_empty() && start.elapsed() < self.strangers.patience {
            for peer in self.strangers.words.keys().copied().collect::<Vec<_>>() {
                if self.read_word(peer)? != Posted::Again {
                    self.strangers.words.remove(&peer);
                }
            }
            // SAFETY: the queue is open. A read of no entries only drives the provider, so completions keep for `progress`.
            self.watchdog.watch(|| unsafe { fi_cq_read(self.resources.queue, null_mut(), 0) });
            std::thread::sleep(STEP);
        }
        Ok(())
    }

    fn read_word(&mut self, peer: u32) -> Result<Posted, Fault> {
        let Some(to) = self.peer(Some(peer))? else { return Ok(Posted::Again) };
        let word = self.strangers.words[&peer];
        let memory =
            self.resources.contact.as_mut().expect("only a port with a word has strangers");
        let landing = memory.landing;
        let context = memory.contexts.of(peer).cast();
        // SAFETY: each peer has a context of its own, and is read once. It keeps its word while it is open.
        let code = self.watchdog.watch_send(peer, || unsafe {
            *Operation::of(context) =
                Operation { peer: Some(peer), role: Role::Contact, ..Operation::default() };
            remote::post(self.resources.endpoint, Access::Get, landing, to.address, word, context)
        });
        posted("a connection", code, Posted::Pending)
            .map_err(|cause| Fault { peer: Some(peer), cause })
    }
}
