"""Runs the workload without one patch of a speed-up, which PATCH names as `layer module`."""

import dataclasses
import importlib
import os

from cachekit import Layer, plugin_manager

if patch := os.environ["PATCH"].split():
    every_layer = plugin_manager.PluginManager.layers

    def layers(self: plugin_manager.PluginManager) -> list[Layer]:
        found = every_layer(self)
        (place,) = (place for place, layer in enumerate(found) if layer.name == patch[0])
        attach = dict(found[place].attach)
        del attach[patch[1]]
        found[place] = dataclasses.replace(found[place], attach=attach)
        return found

    plugin_manager.PluginManager.layers = layers  # type: ignore[method-assign]

importlib.import_module("workload").main()
