<mujoco model="arm">
  <option timestep="0.005"/>
  <default>
    <joint axis="0 0 1" damping="0.1" armature="0.01"/>
    <geom type="capsule" size="0.02" contype="0" rgba="0 0.45 0.7 1"/>
    <motor ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <light pos="0 0 2"/>
    <camera pos="0 0 1.5"/>
    <body name="upper">
      <joint name="shoulder"/>
      <geom fromto="0 0 0 0.3 0 0" mass="0.6"/>
      <body name="lower" pos="0.3 0 0">
        <joint name="elbow"/>
        <geom fromto="0 0 0 0.25 0 0" mass="0.4"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="shoulder_torque" joint="shoulder"/>
    <motor name="elbow_torque" joint="elbow"/>
  </actuator>
</mujoco>
