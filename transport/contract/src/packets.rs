//! A whole [`Fabric`] from one that only sends and receives packets.
//!
//! Each packet of that fabric is a *frame*: a header, and then either a packet of the transport or a chunk of a payload. The
//! transport sends a payload only once its receive is posted, since this fabric offers no way to [pull](Pull) one. So
//! a chunk always finds its buffer, by its tag, and chunks may come in any order. The transport emulates remote memory.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use crate::{
    AddressBook, Capabilities, Completion, Doorbell, EAGER_BYTES, Error, Fabric, Fault,
    LARGEST_EAGER_BYTES, LARGEST_PACKET_BYTES, Lane, PACKET_BYTES, Post, Posted, ProcessState,
    Pull, RemoteSupport, Ring, Seat, Span, Strategy,
};

/// One port of a fabric that carries packets. Each arrives whole and once, in any order. No call waits.
pub trait PacketFabric: Send {
    /// The longest packet, which is the same on every port. It is 4,096 bytes at least, and 64 KiB at most are used.
    const LONGEST_BYTES: usize;

    /// Takes a peer's address, before the first send to it. A port may be its own peer.
    fn connect(&mut self, peer: u32, address: &[u8]) -> Result<(), Fault>;

    /// Sends a packet. Returns `false` if there is no room for it now. A peer with no room must not hold up another.
    fn send(&mut self, peer: u32, packet: &[u8]) -> Result<bool, Fault>;

    /// Writes the next packet from any peer at the start of `room`, and returns its length, if one has come.
    fn receive(&mut self, room: &mut [u8]) -> Result<Option<usize>, Fault>;

    /// Sends more of the packets that it has accepted but still holds, as a stream does after a partial write. Returns whether
    /// it holds none any more. The port calls this in every poll, and until then neither sleeps for long nor closes.
    fn flush(&mut self) -> Result<bool, Fault> {
        Ok(true)
    }

    /// What can be read while a packet waits. With none, a port that waits takes short naps instead of sleeping.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FrameHeader {
    /// That of the payload's receive, or [`NO_PAYLOAD`].
    tag: u32,
    /// Where the chunk starts in its payload, and the length of that.
    offset: u32,
    len: u32,
}

const NO_PAYLOAD: u32 = u32::MAX;
const HEADER_BYTES: usize = size_of::<FrameHeader>();
/// A poll moves no more frames than this in each direction, for each payload.
const FRAMES_A_POLL: usize = 16;
/// Nothing tells when a peer has room again, so a port with a payload to send sleeps no longer than this.
const NAP: Duration = Duration::from_micros(50);

/// How long closing waits for a peer to take what is left for it.
const LAST_FLUSH: Duration = Duration::from_secs(10);

/// A payload that is being sent or received.
struct ChunkedPayload {
    post: Post,
    span: Span<()>,
    moved_bytes: usize,
}

/// The endpoint of a back end that implements only [`PacketFabric`].
pub struct OverPackets<P> {
    packets: P,
    capabilities: Capabilities,
    peers: Box<dyn AddressBook>,
    is_connected: Vec<bool>,
    /// The frame that is being made, the one that is being read, and the one whose packet the transport has.
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    lent: Vec<u8>,
    /// The length of the incoming frame, while that holds a packet.
    arrived_bytes: Option<usize>,
    sends: VecDeque<ChunkedPayload>,
    /// By tag.
    receives: HashMap<u32, ChunkedPayload>,
    is_streaming: bool,
    is_flushed: bool,
    /// A send has failed. What has arrived is read first, since a peer's last word may name the real cause.
    fault: Option<Fault>,
    is_closing: bool,
    doorbell: Doorbell,
}

// SAFETY: the spans lead to memory that is lent to this endpoint, and is tied to no thread.
unsafe impl<P: PacketFabric> Send for OverPackets<P> {}

impl<P: PacketFabric> OverPackets<P> {
    const FRAME_BYTES: usize = {
        assert!(P::LONGEST_BYTES >= HEADER_BYTES + PACKET_BYTES, "a packet must hold 4,096 bytes");
        let most = HEADER_BYTES + LARGEST_PACKET_BYTES;
        if P::LONGEST_BYTES < most { P::LONGEST_BYTES } else { most }
    };

    /// The endpoint of the port that has this seat. It sets those capabilities that follow from its own ways.
    pub fn new(packets: P, Seat { capabilities, peers }: Seat) -> Result<Self, Error> {
        if capabilities.strategy != Strategy::Announce {
            return Err(Error::Config("a back end of packets receives only by `announce`".into()));
        }
        let packet_bytes = Self::FRAME_BYTES - HEADER_BYTES;
        let capabilities = Capabilities {
            wakes: packets.descriptor().is_some(),
            packet_bytes,
            eager_bytes: if packet_bytes == LARGEST_PACKET_BYTES {
                LARGEST_EAGER_BYTES
            } else {
                EAGER_BYTES
            },
            receives_anywhere: true,
            pull: Pull::Never,
            remote: RemoteSupport::default(),
            ..capabilities
        };
        Ok(Self {
            packets,
            capabilities,
            peers,
            is_connected: Vec::new(),
            outgoing: Vec::new(),
            incoming: vec![0; Self::FRAME_BYTES],
            lent: vec![0; Self::FRAME_BYTES],
            arrived_bytes: None,
            sends: VecDeque::new(),
            receives: HashMap::new(),
            is_streaming: false,
            is_flushed: true,
            fault: None,
            is_closing: false,
            doorbell: Doorbell::new()?,
        })
    }

    /// Returns `false` while the peer's address is being looked up.
    fn connect(&mut self, peer: u32) -> Result<bool, Fault> {
        let index = peer as usize;
        self.is_connected.resize(self.is_connected.len().max(index + 1), false);
        if !self.is_connected[index]
            && let Some(address) = self.peers.address(peer)?
        {
            self.packets.connect(peer, &address)?;
            self.is_connected[index] = true;
        }
        Ok(self.is_connected[index])
    }

    /// Returns `false` if the frame must be tried again.
    fn send_frame(&mut self, peer: u32, header: FrameHeader, body: &[u8]) -> bool {
        self.outgoing.clear();
        self.outgoing.extend_from_slice(bytemuck::bytes_of(&header));
        self.outgoing.extend_from_slice(body);
        let sent = self
            .connect(peer)
            .and_then(|is_connected| Ok(is_connected && self.packets.send(peer, &self.outgoing)?));
        sent.unwrap_or_else(|Fault { cause, .. }| {
            self.fault.get_or_insert(Fault { peer: Some(peer), cause });
            true
        })
    }

    fn flush(&mut self) {
        self.is_flushed = self.packets.flush().unwrap_or_else(|fault| {
            self.fault.get_or_insert(fault);
            true
        });
    }

    /// Sends some more of a payload. Returns whether all of it has left.
    fn send_chunks(&mut self, send: &mut ChunkedPayload) -> bool {
        let peer = send.post.peer.expect("a send has a peer");
        // SAFETY: a pending send's span stays valid and unchanged, and is the processor's memory.
        let payload = unsafe { std::slice::from_raw_parts(send.span.start, send.span.len) };
        for _ in 0..FRAMES_A_POLL {
            let rest = &payload[send.moved_bytes..];
            let chunk = &rest[..rest.len().min(Self::FRAME_BYTES - HEADER_BYTES)];
            let header = FrameHeader {
                tag: send.post.tag,
                offset: send.moved_bytes as u32,
                len: payload.len() as u32,
            };
            if !self.send_frame(peer, header, chunk) {
                break;
            }
            self.is_streaming = true;
            send.moved_bytes += chunk.len();
            if send.moved_bytes == payload.len() {
                return true;
            }
        }
        false
    }

    /// Reads frames up to the next that holds a packet. Returns whether none was left to read.
    fn receive_frames(&mut self, completions: &mut Vec<Completion>) -> Result<bool, Fault> {
        for _ in 0..FRAMES_A_POLL {
            if self.arrived_bytes.is_some() {
                break;
            }
            let Some(len) = self.packets.receive(&mut self.incoming)? else { return Ok(true) };
            let frame =
                self.incoming.get(..len).and_then(|frame| frame.split_at_checked(HEADER_BYTES));
            let (header, body) =
                frame.ok_or_else(|| format!("a packet of {len} bytes has arrived damaged"))?;
            let header: FrameHeader = bytemuck::pod_read_unaligned(header);
            if header.tag == NO_PAYLOAD {
                self.arrived_bytes = Some(len);
            } else {
                self.is_streaming = true;
                completions.extend(land(&mut self.receives, header, body)?);
            }
        }
        Ok(false)
    }
}

/// Copies a chunk into its receive. Returns the end of that, if the payload is now whole.
fn land(
    receives: &mut HashMap<u32, ChunkedPayload>,
    FrameHeader { tag, offset, len }: FrameHeader,
    chunk: &[u8],
) -> Result<Option<Completion>, Fault> {
    let [offset, len] = [offset as usize, len as usize];
    let fits =
        |receive: &&mut ChunkedPayload| offset + chunk.len() <= len && len <= receive.span.len;
    let Some(receive) = receives.get_mut(&tag).filter(fits) else {
        return Err("a payload has arrived that fits no receive".to_owned().into());
    };
    // SAFETY: a pending receive's span is this endpoint's to write, and the chunk lies within it.
    unsafe { receive.span.start.add(offset).copy_from_nonoverlapping(chunk.as_ptr(), chunk.len()) };
    receive.moved_bytes += chunk.len();
    if receive.moved_bytes < len {
        return Ok(None);
    }
    Ok(receives.remove(&tag).map(|receive| Completion::received(receive.post.op, tag, len)))
}

// SAFETY: only this endpoint's own calls touch a span, within its bounds, and only while a `ChunkedPayload` holds it.
unsafe impl<P: PacketFabric> Fabric for OverPackets<P> {
    type Registration = ();
    const PINS_PAGES: bool = false;

    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn ring(&self) -> Ring {
        self.doorbell.ring()
    }

    unsafe fn send(&mut self, post: Post, span: Span<()>) -> Result<Posted, Fault> {
        if post.lane != Lane::Packet {
            let mut send = ChunkedPayload { post, span, moved_bytes: 0 };
            if self.send_chunks(&mut send) {
                return Ok(Posted::Done);
            }
            self.sends.push_back(send);
            return Ok(Posted::Pending);
        }
        // SAFETY: the caller keeps the span valid during the call.
        let packet = unsafe { std::slice::from_raw_parts(span.start, span.len) };
        let header = FrameHeader { tag: NO_PAYLOAD, ..FrameHeader::zeroed() };
        let is_sent = self.send_frame(post.peer.expect("a send has a peer"), header, packet);
        Ok(if is_sent { Posted::Done } else { Posted::Again })
    }

    fn lend_packet(&mut self) -> Option<*const [u8]> {
        let len = self.arrived_bytes.take()?;
        std::mem::swap(&mut self.incoming, &mut self.lent);
        Some(&self.lent[HEADER_BYTES..len])
    }

    unsafe fn receive(&mut self, post: Post, span: Span<()>) -> Result<Posted, Fault> {
        // Packets are lent, so their buffers are never used.
        if post.lane != Lane::Packet {
            self.receives.insert(post.tag, ChunkedPayload { post, span, moved_bytes: 0 });
        }
        Ok(Posted::Pending)
    }

    fn take_back(&mut self, op: u32, _: Duration, _: &mut Vec<Completion>) -> bool {
        self.receives.retain(|_, receive| receive.post.op != op);
        true
    }

    fn progress(&mut self, completions: &mut Vec<Completion>) -> Result<(), Fault> {
        self.is_streaming = false;
        for _ in 0..self.sends.len() {
            let mut send = self.sends.pop_front().expect("each turn puts one back at most");
            if self.send_chunks(&mut send) {
                completions.push(Completion::sent(send.post.op));
            } else {
                self.sends.push_back(send);
            }
        }
        self.flush();
        let is_drained = self.receive_frames(completions)?;
        // Once all are closing, a peer may have left with nothing lost.
        self.fault.take_if(|_| is_drained).filter(|_| !self.is_closing).map_or(Ok(()), Err)
    }

    fn wait(&mut self, timeout: Duration, also: &[BorrowedFd<'_>]) -> Result<(), Fault> {
        self.flush();
        if self.arrived_bytes.is_none() && self.fault.is_none() {
            let timeout =
                if self.sends.is_empty() && self.is_flushed { timeout } else { timeout.min(NAP) };
            self.doorbell.wait(self.packets.descriptor(), also, timeout);
        }
        Ok(())
    }

    fn note_closing(&mut self) {
        self.is_closing = true;
    }

    fn is_streaming(&self) -> bool {
        self.is_streaming
    }

    fn process_state(&mut self, rank: u32) -> ProcessState {
        self.peers.process_state(rank)
    }

    fn close(&mut self, orderly: bool) -> bool {
        // A peer may be waiting for the last packet.
        let start = Instant::now();
        self.flush();
        while orderly && !self.is_flushed && start.elapsed() < LAST_FLUSH {
            std::thread::sleep(NAP);
            self.flush();
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Identity;

    /// A port that talks to itself. A packet takes two flushes to leave, and later ones overtake earlier ones.
    #[derive(Default)]
    struct Sluggish {
        held: Vec<Vec<u8>>,
        flushes: usize,
        arrived: Vec<Vec<u8>>,
    }

    impl PacketFabric for Sluggish {
        const LONGEST_BYTES: usize = 4096;

        fn connect(&mut self, _: u32, _: &[u8]) -> Result<(), Fault> {
            Ok(())
        }

        fn send(&mut self, _: u32, packet: &[u8]) -> Result<bool, Fault> {
            self.held.push(packet.into());
            Ok(true)
        }

        fn flush(&mut self) -> Result<bool, Fault> {
            self.flushes += 1;
            if self.flushes.is_multiple_of(2) {
                self.arrived.extend(self.held.pop());
            }
            Ok(self.held.is_empty())
        }

        fn receive(&mut self, room: &mut [u8]) -> Result<Option<usize>, Fault> {
            Ok(self.arrived.pop().map(|packet| {
                room[..packet.len()].copy_from_slice(&packet);
                packet.len()
            }))
        }
    }

    struct Alone;

    impl AddressBook for Alone {
        fn address(&mut self, _: u32) -> Result<Option<Vec<u8>>, Fault> {
            Ok(Some(Vec::new()))
        }

        fn process_state(&mut self, _: u32) -> ProcessState {
            ProcessState::Running
        }
    }

    #[test]
    fn a_payload_is_whole_though_its_chunks_come_backwards_and_closing_flushes() {
        let identity =
            Identity { rank: 0, ranks: 1, ranks_on_node: 1, cores_on_node: 1, backend: "sluggish" };
        let seat = Seat::new(Capabilities::new(identity, Strategy::Announce), Box::new(Alone));
        let mut sent: Vec<u8> = (0..20_000).map(|index| (index % 251) as u8).collect();
        let mut received = vec![0; 30_000];
        let mut endpoint = OverPackets::new(Sluggish::default(), seat).unwrap();
        let span = |bytes: &mut [u8]| Span {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            registration: (),
        };
        let post = |op, lane| Post { op, lane, peer: Some(0), tag: 7 };
        // SAFETY: both vectors outlive the endpoint, and are left alone until their operations have ended.
        unsafe {
            endpoint.receive(post(1, Lane::Exact), span(&mut received)).unwrap();
            assert_eq!(endpoint.send(post(2, Lane::Exact), span(&mut sent)).unwrap(), Posted::Done);
        }
        let mut completions = Vec::new();
        (0..20).for_each(|_| endpoint.progress(&mut completions).unwrap());
        assert!(matches!(completions[..], [Completion { op: 1, len: 20_000, .. }]));
        assert_eq!(received[..20_000], sent);

        // SAFETY: a packet is copied during the call.
        unsafe { endpoint.send(post(3, Lane::Packet), span(&mut sent[..10])) }.unwrap();
        endpoint.close(true);
        assert_eq!(endpoint.packets.arrived.len(), 1);
    }
}
