//! The address record that each rank publishes.
//!
//! A record is fields in hexadecimal, joined by `-`: the rank's terms, its process, its door, at rank 0 the map of nodes,
//! the address of each of its ports,
//! and last a CRC-32 of all that. A program's own exchange may cut or damage a record, and a fabric library reads an
//! address on trust. So no field is used unless the sum is right.

use crate::Process;

/// One field of a record.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    Terms,
    Process,
    /// Where the ranks of its node can call it.
    Door,
    NodeMap,
    /// The address of this port.
    Address(u32),
}

fn sum_of(fields: &str) -> String {
    format!("{:08x}", crc32fast::hash(fields.as_bytes()))
}

/// The record of this process.
pub(crate) fn write(terms: &str, door: &str, node_map: &[u8], addresses: &[Vec<u8>]) -> String {
    let mut fields = vec![
        hex::encode(terms),
        hex::encode(bytemuck::bytes_of(&Process::own())),
        hex::encode(door),
        hex::encode(node_map),
    ];
    fields.extend(addresses.iter().map(hex::encode));
    let fields = fields.join("-");
    format!("{fields}-{}", sum_of(&fields))
}

/// A field of the record, unless that is cut or damaged.
pub(crate) fn read(record: &str, field: Field) -> Option<Vec<u8>> {
    let (fields, _) = record.rsplit_once('-').filter(|(fields, sum)| *sum == sum_of(fields))?;
    let position = match field {
        Field::Terms => 0,
        Field::Process => 1,
        Field::Door => 2,
        Field::NodeMap => 3,
        Field::Address(port) => 4 + port as usize,
    };
    hex::decode(fields.split('-').nth(position)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_is_cut_anywhere_or_damaged_gives_no_field() {
        let record = write("a=1", "", &[], &[vec![1, 2, 3], vec![4, 5]]);
        assert_eq!(read(&record, Field::Address(1)), Some(vec![4, 5]));
        for end in 0..record.len() {
            assert_eq!(read(&record[..end], Field::Terms), None, "cut at {end}");
        }
        assert_eq!(read(&record.replace("010203", "010204"), Field::Address(0)), None);
    }
}
