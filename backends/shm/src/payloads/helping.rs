//! A sender that helps to copy its long payload, since it often has nothing else to do.
//!
//! 1. The receiver sends `Help`, with its buffer's address, and starts to read.
//! 2. If the sender polls in time, it writes from the other end. The two [claim](super::claims) parts until they meet.
//! 3. A sender that has claimed anything says `Helped`, and the read ends only then.
//!
//! Whatever the system has forbidden either to copy is then read afresh. A lent slice gets no help, since it could not be taken
//! back from a helper that has frozen.

use fabric_contract::{Fault, RemoteKey};

use super::claims::Claims;
use super::{HELP, HELPED, Note, Payloads, Read, part_at, send_note, stores_for};
use crate::mates::Mates;
use crate::mesh::Mesh;

/// A shorter payload is copied before its sender could be of much help.
pub(super) const LEAST_SHARED_BYTES: usize = 512 << 10;

/// The program may compute after this poll, so `Helped` outwaits another sender's lock on a shared ring.
const TRIES_TO_TELL: u32 = 1000;

/// A read whose sender may still be writing the back of its room.
pub(super) struct HelpedRead {
    read: Read,
    /// How much of the front the receiver has filled.
    front_bytes: usize,
}

impl Payloads {
    pub(super) fn read_with_help(
        &mut self,
        mesh: &mut Mesh,
        mates: &mut dyn Mates,
        read: Read,
    ) -> Result<(), Fault> {
        let len = read.room.len();
        let serial = Claims::open(&mesh.card(mesh.me()).claims, len).serial;
        let target = RemoteKey::of_address(read.room.cast()).address;
        // If the ring is full, the receiver claims everything.
        send_note(mesh, read.peer, HELP, Note { tag: serial, target, ..read.note() }, &[]);

        let claims = Claims { word: &mesh.card(mesh.me()).claims, serial, len };
        let mut front_bytes = 0;
        // A fault is met again when the rest is read.
        while let Some(part) = claims.claim_front()
            && read.narrowed(part.clone()).copy(mates).unwrap_or(false)
        {
            front_bytes = part.end;
        }
        if !claims.close() {
            return self.read_alone(mates, read.narrowed(front_bytes..len));
        }
        self.helped.insert(read.completion.op, HelpedRead { read, front_bytes });
        Ok(())
    }

    pub(super) fn help(&mut self, mesh: &mut Mesh, mates: &mut dyn Mates, call: Note) {
        let len = call.len as usize;
        let claims = Claims { word: &mesh.card(call.sender).claims, serial: call.tag, len };
        let payload = RemoteKey { address: call.address, key: 0 }.pointer();
        let mut unwritten_bytes = len;
        let mut has_claimed = false;
        while let Some(part) = claims.claim_back() {
            has_claimed = true;
            let target = call.target + part.start as u64;
            // SAFETY: after a claim, the receiver ends neither its receive nor this port's send until it has `Helped`. Its buffer
            // is a pool's, which stays mapped while the receive is pending, and the claimed bytes are this port's alone.
            if !unsafe {
                mates.write(call.sender, target, part_at(payload, part.clone()), stores_for(len))
            } {
                break;
            }
            unwritten_bytes = part.start;
        }
        let helped = Note { len: unwritten_bytes as u64, ..call };
        let try_to_tell = |_| send_note(mesh, call.sender, HELPED, helped, &[]);
        if has_claimed && !(0..TRIES_TO_TELL).any(try_to_tell) {
            self.queue(call.sender, HELPED, helped, None);
        }
    }

    pub(super) fn handle_helped(&mut self, note: Note) {
        let Some(HelpedRead { read, front_bytes }) = self.helped.remove(&note.op) else { return };
        if self.lost.contains(&read.peer) {
            self.completions.push(read.completion);
        } else {
            self.due.push_front(read.narrowed(front_bytes..note.len as usize));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};
    use std::time::Duration;

    use fabric_contract::copying::Stores;
    use fabric_contract::{
        Attachment, Completion, Config, Exposure, Fabric, Lane, Post, ProcessState, Span,
    };

    use super::*;
    use crate::{Endpoint, Memory};

    const LEN: usize = LEAST_SHARED_BYTES + 12_345;

    /// Threads whose copies are counted, and may be forbidden.
    struct Watched {
        may_copy: bool,
        copied_bytes: Arc<Mutex<usize>>,
        /// What the peer does during each read.
        meanwhile: Box<dyn FnMut() + Send>,
    }

    impl Watched {
        /// # Safety
        /// As for `copy_nonoverlapping`.
        unsafe fn copy(&mut self, to: *mut u8, from: *const u8, len: usize) -> bool {
            if self.may_copy {
                *self.copied_bytes.lock().unwrap() += len;
                // SAFETY: the caller's duty.
                unsafe { to.copy_from_nonoverlapping(from, len) };
            }
            self.may_copy
        }
    }

    impl Mates for Watched {
        unsafe fn read(
            &mut self,
            _: u32,
            address: u64,
            to: *mut [u8],
            _: Stores,
        ) -> Result<bool, Fault> {
            (self.meanwhile)();
            // SAFETY: the caller's duty.
            Ok(unsafe { self.copy(to.cast(), RemoteKey { address, key: 0 }.pointer(), to.len()) })
        }

        unsafe fn write(&mut self, _: u32, address: u64, from: *const [u8], _: Stores) -> bool {
            // SAFETY: the caller's duty.
            unsafe { self.copy(RemoteKey { address, key: 0 }.pointer(), from.cast(), from.len()) }
        }

        fn sleep(&mut self, _: Duration) {}

        fn has_ended(&mut self, _: u32) -> bool {
            false
        }

        fn open_window(&mut self, _: u32, _: *mut [u8]) -> Option<Exposure> {
            None
        }

        fn attach(&mut self, _: RemoteKey) -> Result<Attachment, Fault> {
            unreachable!("there is no window")
        }

        fn process_state(&mut self, _: u32) -> ProcessState {
            ProcessState::Running
        }
    }

    /// An endpoint, and what it has completed.
    struct End(Endpoint, Vec<Completion>);

    impl End {
        fn poll(&mut self) {
            assert!(self.0.lend_packet().is_none());
            self.0.progress(&mut self.1).unwrap();
        }
    }

    /// One payload on its way. The sender polls during each of the receiver's reads.
    struct Scene {
        sender: Arc<Mutex<End>>,
        receiver: End,
        written_bytes: Arc<Mutex<usize>>,
        payload: Vec<u8>,
        room: Vec<u8>,
    }

    impl Scene {
        fn new(may_read: bool, may_write: bool, memory: Memory) -> Self {
            let ends = crate::open_threads(2, &Config::default()).unwrap();
            let [mut sender, mut receiver]: [Endpoint; 2] = ends.try_into().ok().unwrap();
            let written_bytes = Arc::<Mutex<usize>>::default();
            let copied_bytes = written_bytes.clone();
            let meanwhile = Box::new(|| {});
            sender.mates = Box::new(Watched { may_copy: may_write, copied_bytes, meanwhile });
            let mut payload: Vec<u8> = (0..LEN).map(|index| (1 + index % 251) as u8).collect();
            let mut room = vec![0; LEN];
            let post = |peer| Post { op: 7, lane: Lane::Ahead, peer: Some(peer), tag: 0 };
            let span = |bytes: &mut Vec<u8>| Span {
                start: bytes.as_mut_ptr(),
                len: LEN,
                registration: memory,
            };
            // SAFETY: the scene keeps both vectors, and reads them only once the operations have ended.
            unsafe {
                sender.send(post(1), span(&mut payload)).unwrap();
                receiver.receive(post(0), span(&mut room)).unwrap();
            }
            let sender = Arc::new(Mutex::new(End(sender, Vec::new())));
            let helper = sender.clone();
            let meanwhile = Box::new(move || helper.lock().unwrap().poll());
            receiver.mates =
                Box::new(Watched { may_copy: may_read, copied_bytes: Arc::default(), meanwhile });
            Self { sender, receiver: End(receiver, Vec::new()), written_bytes, payload, room }
        }

        /// Checks that the payload arrives whole, and returns how much of it the sender has written.
        fn finish(mut self) -> usize {
            for _ in 0..1000 {
                self.receiver.poll();
                self.sender.lock().unwrap().poll();
            }
            assert!(matches!(self.receiver.1[..], [Completion { op: 7, len: LEN, .. }]));
            assert!(matches!(self.sender.lock().unwrap().1[..], [Completion { op: 7, .. }]));
            assert!(self.room == self.payload);
            *self.written_bytes.lock().unwrap()
        }
    }

    #[test]
    fn a_payload_arrives_whole_whichever_end_is_forbidden_to_copy() {
        for may_read in [true, false] {
            assert!((1..LEN).contains(&Scene::new(may_read, true, Memory::Pooled).finish()));
            assert_eq!(Scene::new(may_read, false, Memory::Pooled).finish(), 0);
        }
    }

    #[test]
    fn a_lent_slice_is_written_by_its_owner_alone() {
        assert_eq!(Scene::new(true, true, Memory::Lent).finish(), 0);
    }

    #[test]
    fn a_buffer_stays_with_a_lost_helper_until_that_says_that_it_has_ended() {
        let mut scene = Scene::new(true, true, Memory::Pooled);
        let receiver = &mut scene.receiver;
        receiver.poll();
        receiver.0.abandon(0);
        receiver.0.progress(&mut receiver.1).unwrap();
        assert!(receiver.1.is_empty());
        receiver.poll();
        assert_eq!(receiver.1.len(), 1);
    }
}
