"""Runs the workload without one patch of a speed-up, which PATCH names as `layer module`."""

import dataclasses
import importlib
import os

from cachekit import Layer, Patches, plugin_manager

if patch := os.environ["PATCH"].split():
    name, module = patch
    every_layer = vars(plugin_manager.PluginManager)["layers"].func

    def layers(self: plugin_manager.PluginManager) -> list[Layer]:
        found: list[Layer] = every_layer(self)
        (place,) = (place for place, layer in enumerate(found) if layer.name == name)
        layer = found[place]
        assert module in layer.modules
        found[place] = dataclasses.replace(
            layer,
            attach={other: it for other, it in layer.attach.items() if other != module},
            patches=Patches(it for it in layer.patches if it.module != module),
        )
        return found

    vars(plugin_manager.PluginManager)["layers"].func = layers

importlib.import_module("workload").main()
