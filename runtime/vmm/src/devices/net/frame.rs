//! Moving the 802.1Q tag in and out of the start of a packet. The payload is never touched.

use virtio_bindings::virtio_net::VIRTIO_NET_HDR_F_NEEDS_CSUM;

/// The size of `struct virtio_net_hdr_v1`, which the taps use too.
pub const HEADER_LEN: usize = 12;
pub const TAG_LEN: usize = 4;
/// The header and both MAC addresses: all that comes before the tag.
pub const PLAIN_LEN: usize = HEADER_LEN + 12;
pub const TAGGED_LEN: usize = PLAIN_LEN + TAG_LEN;

const FLAGS: usize = 0;
const HDR_LEN: usize = 2;
const CSUM_START: usize = 6;
const NUM_BUFFERS: usize = 10;
const TPID: [u8; 2] = [0x81, 0x00];
const VLAN_MASK: u16 = 0xfff;

/// The VLAN of a packet from the guest, and its start without the tag. `None` drops it.
pub fn untag(start: &[u8; TAGGED_LEN]) -> Option<(u16, [u8; PLAIN_LEN])> {
    let (plain, tag) = start.split_first_chunk::<PLAIN_LEN>()?;
    let mut plain = *plain;
    move_offsets(&mut plain, -(TAG_LEN as i16))?;
    (tag[..2] == TPID).then(|| (u16::from_be_bytes([tag[2], tag[3]]) & VLAN_MASK, plain))
}

/// The start of a packet for the guest, which fills `buffers` buffers. `None` drops it.
pub fn tag(mut plain: [u8; PLAIN_LEN], vlan: u16, buffers: u16) -> Option<[u8; TAGGED_LEN]> {
    move_offsets(&mut plain, TAG_LEN as i16)?;
    plain[NUM_BUFFERS..HEADER_LEN].copy_from_slice(&buffers.to_le_bytes());
    let mut start = [0; TAGGED_LEN];
    start[..PLAIN_LEN].copy_from_slice(&plain);
    start[PLAIN_LEN..].copy_from_slice([TPID, vlan.to_be_bytes()].as_flattened());
    Some(start)
}

fn move_offsets(header: &mut [u8; PLAIN_LEN], by: i16) -> Option<()> {
    let get = |header: &[u8], at: usize| u16::from_le_bytes([header[at], header[at + 1]]);
    if u32::from(header[FLAGS]) & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0 {
        let start = get(header, CSUM_START).checked_add_signed(by)?;
        header[CSUM_START..][..2].copy_from_slice(&start.to_le_bytes());
    }
    // This one is only a hint, and zero gives none.
    if let len @ 1.. = get(header, HDR_LEN) {
        header[HDR_LEN..][..2].copy_from_slice(&len.saturating_add_signed(by).to_le_bytes());
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn partial_checksum_at(start: u8) -> [u8; PLAIN_LEN] {
        let mut plain = [0xaa; PLAIN_LEN];
        plain[..HEADER_LEN].copy_from_slice(&[1, 1, 66, 0, 0, 5, start, 0, 16, 0, 3, 0]);
        plain
    }

    #[test]
    fn a_tag_moves_the_offsets_and_comes_off_again() {
        let tagged = tag(partial_checksum_at(34), 0x123, 3).unwrap();
        assert_eq!(tagged[..HEADER_LEN], [1, 1, 70, 0, 0, 5, 38, 0, 16, 0, 3, 0]);
        assert_eq!(tagged[PLAIN_LEN..], [0x81, 0, 1, 0x23]);
        assert_eq!(untag(&tagged), Some((0x123, partial_checksum_at(34))));
    }

    #[test]
    fn a_packet_without_a_tag_or_with_a_checksum_before_it_is_dropped() {
        let tagged = tag(partial_checksum_at(34), 7, 1).unwrap();
        for (at, byte) in [(PLAIN_LEN, 0x08), (CSUM_START, 3)] {
            let mut bad = tagged;
            bad[at] = byte;
            assert_eq!(untag(&bad), None);
        }
    }
}
