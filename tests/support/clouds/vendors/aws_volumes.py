"""EBS on top of moto, which has no rules on zones and holders, and frees a volume before its instance has ended."""

import shutil

from tests.support.clouds.volumes import FILESYSTEM_MARK

from .aws_wire import refusal


class Ebs:
    """Part of the simulator of AWS."""

    def add_volume(self, name, region=None, *, zone="b", blank=False, snapshot=False):
        with self.lock:
            region = region or self.default_region
            records = self.account.region(region)
            record = records.create_volume(size=1, zone_name=region + zone)
            record.snapshot_id = "snap-0123456789abcdef0" if snapshot else None
            record.add_tag("Name", name)
            volume = super().add_volume(name, region, id=record.id)
            volume.write_raw(b"" if blank else FILESYSTEM_MARK)
            return volume

    def equip(self, instance):
        for volume in self.volumes:
            instance.box.make_pluggable(volume)

    def keep_root_disk(self, instance):
        """Before it ends. One that is not deleted on termination becomes a volume like any other."""
        record = self._record(instance)
        root = record.block_device_mapping.get(record.root_device_name)
        if root and not root.delete_on_termination:
            volume = super().add_volume(instance.label, instance.stock.region, id=root.volume_id)
            instance.box.save_disk(volume.folder)
            volume.write_raw(FILESYSTEM_MARK)
            volume.holder, volume.attachment = instance, self._moto_volume(volume).attachment
            volume.bill = instance.bill_storage(self.disk_rates[1] * instance.box.disk_gb / 720)

    def _delete_volume(self, region, form):
        if (volume := self._volume(form)).holder:
            raise refusal(400, "VolumeInUse", f"{volume.id} is attached to an instance")
        root = self._moto(region, form)
        self.volumes.remove(volume)
        shutil.rmtree(volume.folder)
        if volume.bill:
            volume.bill.end()
        return root

    def attach(self, volume, instance):
        with self.lock:
            self.account.region(volume.region).attach_volume(volume.id, instance.id, "/dev/sdf")
            self._hold(volume, instance)

    def _hold(self, volume, instance):
        volume.holder, volume.attachment = instance, self._moto_volume(volume).attachment
        instance.box.plug(volume.disk, volume.id.replace("-", ""))

    def _attach_volume(self, region, form):
        volume, (instance,) = self._volume(form), self._named(region, {"InstanceId.1": form["InstanceId"]})
        zone = instance.asked.get("Placement.AvailabilityZone", f"{region}a")
        if zone != self._moto_volume(volume).zone.name:
            raise refusal(400, "InvalidVolume.ZoneMismatch", "The volume is not in the instance's availability zone.")
        if volume.holder:
            raise refusal(400, "VolumeInUse", f"{volume.id} is already attached to an instance")
        self._require([instance], ("running", "stopped"))
        root = self._moto(region, form)
        self._hold(volume, instance)
        return root

    def _detach_volume(self, region, form):
        volume = self._volume(form)
        root = self._moto(region, form)
        volume.holder.box.unplug(volume.disk)
        volume.holder = None
        return root

    def _update_attachments(self):
        for volume in self.volumes:
            if volume.holder and volume.holder.phase == "gone":
                volume.holder = None
            self._moto_volume(volume).attachment = volume.holder and volume.attachment

    def _moto_volume(self, volume):
        return self.account.region(volume.region).get_volume(volume.id)

    def _volume(self, form):
        if not (volume := next((each for each in self.volumes if each.id == form.get("VolumeId")), None)):
            raise refusal(400, "InvalidVolume.NotFound", "The volume does not exist.")
        return volume
