//! What only Vulkan tells of an adapter's memory.

use ash::vk;

/// The largest heap on the device.
pub struct Heap {
    pub size: u64,
    /// What this process may still take of it, given what other programs hold.
    pub free: Option<u64>,
}

#[allow(unsafe_code, reason = "wgpu has no call for an adapter's memory")]
pub fn largest_heap(adapter: &wgpu::Adapter) -> Option<Heap> {
    // SAFETY: the adapter's handles are only read, and `adapter` keeps them alive.
    let vulkan = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = vulkan.shared_instance();
    let device = vulkan.raw_physical_device();
    // SAFETY: as above.
    let memory = unsafe { instance.raw_instance().get_physical_device_memory_properties(device) };
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let (index, heap) = heaps
        .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
        .max_by_key(|(_, heap)| heap.size)?;

    let has_budget = instance.instance_api_version() >= vk::API_VERSION_1_1
        && vulkan.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
    let free = has_budget.then(|| {
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: as above, and both the call and its extension are there.
        unsafe {
            instance.raw_instance().get_physical_device_memory_properties2(device, &mut query)
        };
        budget.heap_budget[index].saturating_sub(budget.heap_usage[index])
    });
    Some(Heap { size: heap.size, free })
}
