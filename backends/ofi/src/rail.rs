//! Telling which of a node's adapters are on one network.
//!
//! A cluster may have several rails with no route between them. Every port must reach every other, so a job keeps to one.

use std::net::IpAddr;
use std::ptr::null_mut;

use crate::info::Info;

/// Adapters with equal rails reach each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rail {
    /// The provider's name for the network. Separate InfiniBand subnets often have the same.
    fabric: String,
    /// The IP subnet, if the provider connects by IP addresses.
    subnet: Option<IpAddr>,
}

impl Rail {
    pub(crate) fn of(entry: &Info) -> Self {
        Self { fabric: entry.fabric(), subnet: entry.ip_address().and_then(subnet_of) }
    }
}

/// Keeps the adapters that are on the rail of the first.
pub(crate) fn keep_first_rail<T>(adapters: &mut Vec<T>, rail_of: impl Fn(&T) -> Rail) {
    let first = adapters.first().map(&rail_of);
    adapters.retain(|adapter| Some(rail_of(adapter)) == first);
}

/// # Safety
/// `address` is null, or a socket address of the length that its family has.
pub(crate) unsafe fn ip_address(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's duty.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => Some(
                address
                    .cast::<libc::sockaddr_in>()
                    .read_unaligned()
                    .sin_addr
                    .s_addr
                    .to_ne_bytes()
                    .into(),
            ),
            libc::AF_INET6 => {
                Some(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}

/// The first address of the subnet in which this node has `address`.
fn subnet_of(address: IpAddr) -> Option<IpAddr> {
    let mut list = null_mut();
    // SAFETY: the list is walked only to its null end, and is freed after that.
    let mask = unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return None;
        }
        let mut interfaces =
            std::iter::successors(list.as_ref(), |interface| interface.ifa_next.as_ref());
        let interface =
            interfaces.find(|interface| ip_address(interface.ifa_addr) == Some(address));
        let mask = interface.and_then(|interface| ip_address(interface.ifa_netmask));
        libc::freeifaddrs(list);
        mask
    };
    match (address, mask?) {
        (IpAddr::V4(address), IpAddr::V4(mask)) => Some((address & mask).into()),
        (IpAddr::V6(address), IpAddr::V6(mask)) => Some((address & mask).into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_lies_in_the_subnet_of_its_interface() {
        assert_eq!(subnet_of([127, 0, 0, 1].into()), Some([127, 0, 0, 0].into()));
    }

    #[test]
    fn adapters_on_another_fabric_or_subnet_than_the_first_are_left_out() {
        let mut adapters = vec![("a", "ib", 1), ("b", "ib", 2), ("c", "other", 1), ("d", "ib", 1)];
        keep_first_rail(&mut adapters, |&(_, fabric, subnet)| Rail {
            fabric: fabric.into(),
            subnet: Some([10, subnet, 0, 0].into()),
        });
        assert_eq!(adapters, [("a", "ib", 1), ("d", "ib", 1)]);
    }
}
